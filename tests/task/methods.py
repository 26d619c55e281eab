"""Tasks that are methods. The models are proxies, so that they need no table."""

from django.db import models

from django_bgtasks import background_task
from tests.testapp.models import Book


class Labelled:
    @background_task
    def label(self, prefix):
        return f"{prefix} {type(self).__name__}"


class Described(models.Model):
    class Meta:
        abstract = True

    @background_task
    def describe(self):
        return f"{type(self).__name__} {self}"

    @classmethod
    @background_task
    def count(cls):
        return [cls.__name__, cls.objects.count()]


class Novel(Labelled, Described, Book):  # noqa: DJ008
    class Meta:
        app_label = "testapp"
        proxy = True

    @background_task(unique=True, concurrency=1, limit_key="{self.owner}")
    def rename(self, title: str, password=None):
        before, self.title = self.title, title
        self.save()
        return before

    rename_soon = rename.using(priority=9)

    @background_task
    async def shout(self, times):
        return self.title * times


class Thriller(Novel):  # noqa: DJ008
    class Meta:
        app_label = "testapp"
        proxy = True


class Mailer:
    @background_task
    def send(self, urgent=False):
        return urgent

    @background_task
    @staticmethod
    def static_below(value):
        return value

    @staticmethod
    @background_task
    def static_above(value):
        return value

    @background_task(unique=True)
    @classmethod
    def class_below(cls, value):
        return [cls.__name__, value]

    @classmethod
    @background_task(unique=True)
    def class_above(cls, value):
        return [cls.__name__, value]

    @classmethod
    @background_task
    async def class_async(cls, value):
        return [cls.__name__, value]


class BulkMailer(Mailer):
    pass
