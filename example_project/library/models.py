from django.conf import settings
from django.db import models
from django.utils import timezone


class Genre(models.TextChoices):
    FICTION = "fiction"
    HISTORY = "history"
    POETRY = "poetry"
    SCIENCE = "science"
    TRAVEL = "travel"


class Book(models.Model):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="books")
    title = models.CharField(max_length=200)
    genre = models.CharField(max_length=20, choices=Genre)
    pages = models.PositiveIntegerField()
    price = models.DecimalField(max_digits=6, decimal_places=2, null=True, blank=True)
    copies = models.PositiveIntegerField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint("owner", "title", name="one_copy_of_each_title")]

    def __str__(self):
        return self.title


class Visit(models.Model):
    """A page view: the kind of row that piles up until something deletes it."""

    path = models.CharField(max_length=200)
    at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self):
        return self.path


class Report(models.Model):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="reports")
    file = models.FileField(upload_to="reports", blank=True)
    requested_at = models.DateTimeField(auto_now_add=True)

    def __str__(self):
        return f"Report {self.pk}"
