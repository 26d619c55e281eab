"""A library that declares its tasks with the django-tasks backport, as Wagtail does."""
