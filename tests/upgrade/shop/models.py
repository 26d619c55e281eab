from django.db import models


class Book(models.Model):
    title = models.CharField(max_length=20)

    class Meta:
        ordering = ["title"]

    def __str__(self):
        return self.title
