"""Defines the API's URLs. Each path works with or without a trailing slash."""

from functools import partial
from typing import Any

from django.urls import path
from rest_framework.routers import SimpleRouter

from django_bgtasks.api import views
from django_bgtasks.api.docs import DocsViewSet

app_name = "bgtasks_api"

router: Any = SimpleRouter(trailing_slash=False, use_regex_path=False)
router.register("tasks", views.TaskViewSet, "task")
router.register("schedules", views.ScheduleViewSet, "schedule")
router.register("queues", views.QueueViewSet, "queue")
router.register("workers", views.WorkerViewSet, "worker")

docs = partial(DocsViewSet.as_view, patterns=router.urls)

urlpatterns = []
url: Any
for url in [
    *router.urls,
    path("schema", docs({"get": "document"}), name="schema"),
    path("docs", docs({"get": "page"}), name="docs"),
    path("docs/<name>", docs({"get": "file"}), name="docs-file"),
]:
    # `schema=None` keeps the view out of the schema that the project makes of its own API.
    view = url.callback.cls.as_view(url.callback.actions, **url.callback.initkwargs, schema=None)
    # The router's "task-list" and "task-detail" are published as "tasks" and "task".
    name = url.name.replace("-list", "s").removesuffix("-detail")
    urlpatterns += [path(f"{url.pattern}/", view), path(str(url.pattern), view, name=name)]
