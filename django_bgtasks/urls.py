"""Defines the URL that `{% task_progress %}` polls. Include it under any prefix."""

from django.urls import path

from django_bgtasks.progress import progress_view

app_name = "bgtasks"
urlpatterns = [path("progress/<str:token>/", progress_view, name="progress")]
