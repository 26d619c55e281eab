"""Who may do what, and set-ups that must not change the answer."""

import base64
import json
import sys

import pytest
from django.db import OperationalError, connection
from django.urls import reverse

from django_bgtasks.models import Schedule, Task
from django_bgtasks.store.reports import listing
from tests.api.conftest import Api
from tests.testapp.tasks.outside import private

SCHEDULE = {"name": "new", "task_name": "remind", "every": 60}
CALLS = [
    ("GET", "tasks", "", ["view_task"]),
    ("POST", "tasks", {"name": "remind"}, ["add_task"]),
    ("GET", "tasks/{task}", "", ["view_task"]),
    ("PATCH", "tasks/{task}", {"status": "cancelled"}, ["view_task", "cancel_task"]),
    ("PATCH", "tasks/{task}", {"status": "ready"}, ["view_task", "retry_task"]),
    ("POST", "tasks/{task}/messages", {"name": "paid"}, ["view_task", "wake_task"]),
    ("GET", "schedules", "", ["view_schedule"]),
    ("POST", "schedules", SCHEDULE, ["add_schedule"]),
    ("GET", "schedules/{schedule}", "", ["view_schedule"]),
    ("PUT", "schedules/{schedule}", SCHEDULE, ["change_schedule"]),
    ("PATCH", "schedules/{schedule}", {"status": "off"}, ["change_schedule"]),
    ("DELETE", "schedules/{schedule}", "", ["delete_schedule"]),
    ("GET", "queues", "", ["view_queue"]),
    ("GET", "queues/mail", "", ["view_queue"]),
    ("PATCH", "queues/mail", {"paused": True}, ["view_queue", "pause_queue"]),
    ("GET", "workers", "", ["view_workerprocess"]),
]
PERMISSIONS = {codename for *_, needed in CALLS for codename in needed}


@pytest.mark.once
@pytest.mark.parametrize(("method", "path", "body", "needed"), CALLS)
def test_each_call_needs_exactly_its_permissions(api_with, method, path, body, needed):
    schedule = Schedule.objects.create(name="old", task_name="remind", every=60)
    path = path.format(task=private.enqueue().pk, schedule=schedule.pk)

    assert Api().send(method, path, body).status_code == 403
    for lacking in needed:
        others = PERMISSIONS - {lacking, lacking.replace("view_", "change_")}
        assert api_with(*others).send(method, path, body).status_code == 403
    assert api_with(*needed).send(method, path, body).status_code < 300


@pytest.mark.parametrize("path", ["schema", "docs", "docs/start.js"])
def test_the_documentation_is_for_those_who_may_use_the_api(api_with, path):
    clients = [Api(), api_with(), api_with("add_task")]

    assert [client.head(path).status_code for client in clients] == [403, 403, 200]


def test_a_cookie_alone_changes_nothing(api_with):
    response = api_with("add_task", enforce_csrf_checks=True).post("tasks", {"name": "remind"})

    assert (response.status_code, Task.objects.count()) == (403, 0)


def test_the_hosts_logins_work_and_no_shared_cache_keeps_the_answer(admin_user):
    def get(credentials):
        header = f"Basic {base64.b64encode(credentials).decode()}"
        return Api().get("tasks", headers={"Authorization": header})

    assert get(b"admin:password").status_code == 200
    assert "private" in get(b"admin:password")["Cache-Control"]
    assert get(b"admin:wrong").status_code == 403
    assert get(b"ad\0min:wrong").status_code in (400, 403)


def test_an_outage_is_a_503(api, monkeypatch):
    def fail(*args, **kwargs):
        raise OperationalError("connection to db.internal refused")

    monkeypatch.setattr(listing, "page", fail)

    response = api.get("tasks")

    assert (response.status_code, response["Retry-After"]) == (503, "5")
    assert "db.internal" not in response.text


@pytest.mark.django_db(databases=["default", "other"])
def test_the_queue_may_have_a_database_of_its_own(api, settings):
    settings.BGTASKS = {"DATABASE": "other"}

    task = api.post("tasks", {"name": "remind"})["Location"]
    schedule = api.post("schedules", SCHEDULE)["Location"]

    assert api.patch(task, {"status": "cancelled"}).json()["status"] == "cancelled"
    assert api.patch(schedule, {"status": "off"}).json()["status"] == "off"
    assert api.patch("queues/default", {"paused": True}).json()["paused"]
    assert len(api.walk("tasks") + api.walk("schedules")) == 2
    assert api.delete(schedule).status_code == 204
    assert not Task.objects.using("default").exists()


@pytest.mark.django_db(transaction=True)
def test_a_refusal_leaves_an_atomic_request_usable(api, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)

    codes = [api.post("schedules", SCHEDULE).status_code for _ in range(2)]
    task = api.post("tasks", {"name": "remind"})["Location"]

    assert codes == [201, 400]
    assert api.patch(task, {"status": "cancelled"}).json()["status"] == "cancelled"


# Both libraries read much of their settings at import, so these need a process of their own.
IN_ANOTHER_HOST = """
import json, django
django.setup()
from django.contrib.auth.models import User
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.settings import spectacular_settings
from tests.api.conftest import Api

api = Api(headers={"Host": "localhost", "Accept": "text/html"})
closed = api.get("tasks").status_code
api.force_login(User.objects.get())
made = api.post("tasks", {"name": "remind", "run_after": "2099-01-31T09:00Z"})
print(json.dumps({
    "closed": closed,
    "run_after": made.json()["run_after"],
    "listed": len(api.get("tasks").json()["results"]),
    "refused": api.post("tasks", {}).json(),
    "docs": api.get("docs").status_code,
    "schema": api.get("schema").json(),
    "host": [spectacular_settings.TITLE, SchemaGenerator().get_schema(public=True)["paths"]],
}))
"""


@pytest.mark.once
def test_the_hosts_rest_settings_change_nothing(commands, api):
    rest = {
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.AllowAny"],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.AdminRenderer"],
        "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.FormParser"],
        "DEFAULT_VERSIONING_CLASS": "rest_framework.versioning.NamespaceVersioning",
        "DEFAULT_PAGINATION_CLASS": "rest_framework.pagination.PageNumberPagination",
        "DEFAULT_SCHEMA_CLASS": None,
        "EXCEPTION_HANDLER": "builtins.print",
        "UNAUTHENTICATED_USER": None,
        "DATETIME_FORMAT": "%d.%m.%Y",
    }
    spectacular = {
        "TITLE": "Shop",
        "CAMELIZE_NAMES": True,
        "SCHEMA_PATH_PREFIX_INSERT": "/shop",
        "SERVERS": [{"url": "/elsewhere"}],
        "AUTHENTICATION_WHITELIST": [],
    }
    host = {"REST_FRAMEWORK": rest, "SPECTACULAR_SETTINGS": spectacular}
    host |= {"ROOT_URLCONF": "tests.api.urls", "TEMPLATES": []}

    process = commands.start_program(sys.executable, "-c", IN_ANOTHER_HOST, settings=host)

    assert process.wait() == 0
    seen = json.loads(process.log.splitlines()[-1])
    schema, usual = seen.pop("schema"), api.get("schema").json()
    assert seen == {
        "closed": 403,
        "run_after": "2099-01-31T09:00:00Z",
        "listed": 1,
        "refused": {"name": ["This field is required."]},
        "docs": 200,
        "host": ["Shop", {}],
    }
    assert (list(schema), list(schema["paths"])) == (list(usual), list(usual["paths"]))
    assert schema["paths"]["/api/v1/tasks"]["post"]["operationId"] == "create_task"
    assert schema["paths"]["/api/v1/tasks"]["post"]["security"] == [{"cookieAuth": []}]


@pytest.mark.once
def test_a_missing_extra_is_named(commands):
    code = "import sys; sys.modules['drf_spectacular'] = None; import django_bgtasks.api.urls"

    process = commands.start_program(sys.executable, "-c", code)

    assert process.wait() == 1
    assert "pip install 'django-bgtasks[api]'" in process.log


@pytest.mark.once
def test_each_path_is_reversed_by_its_name():
    names = {"tasks": [], "task": [7], "schedules": [], "schedule": [7], "queues": []}
    names |= {"queue": ["eu/mail"], "workers": [], "schema": [], "docs": []}

    paths = [reverse(f"bgtasks_api:{name}", args=args) for name, args in names.items()]

    assert [path.removeprefix("/api/v1/") for path in paths] == [
        *("tasks", "tasks/7", "schedules", "schedules/7", "queues", "queues/eu/mail"),
        *("workers", "schema", "docs"),
    ]
