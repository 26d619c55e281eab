"""The OpenAPI schema tells the truth, and no request that it suggests breaks the API."""

import subprocess
import sys

import jsonschema_rs
import pytest
import schemathesis

from django_bgtasks import options, registry
from django_bgtasks.models import Schedule, Task
from django_bgtasks.scheduling import timetable
from django_bgtasks.store import workers
from django_bgtasks.testing import run_tasks
from tests.testapp.models import Book
from tests.testapp.tasks.outside import invoice

pytestmark = pytest.mark.once


def test_the_schema_is_valid_openapi_with_or_without_tasks(api, monkeypatch):
    schemathesis.openapi.from_dict(api.get("schema").json()).validate()
    monkeypatch.setattr(registry, "by_name", {})
    schemathesis.openapi.from_dict(api.get("schema/").json()).validate()


def test_every_writable_field_is_described(api):
    schemas = api.get("schema").json()["components"]["schemas"]
    task, schedule = (set(schemas[k]["properties"]) for k in ("NewTask.invoice", "ScheduleChange"))

    assert task == {"name", "args", "kwargs", *options.USING}
    assert schedule == {"args", "kwargs", "status", *timetable.RULES}


def test_the_schema_holds_the_arguments_of_marked_tasks_only(api):
    document = api.get("schema").json()
    new_task = jsonschema_rs.validator_for(document | {"$ref": "#/components/schemas/NewTask"})

    assert new_task.is_valid({"name": "invoice", "args": [7], "kwargs": {"note": "x"}})
    assert not new_task.is_valid({"name": "invoice", "args": ["7"]})
    assert not new_task.is_valid({"name": "remind", "kwargs": {"channel": "fax"}})
    assert not new_task.is_valid({"name": "private"})


@pytest.mark.parametrize("resource", ["tasks", "schedules"])
def test_the_examples_work_as_they_stand(api, resource):
    Book.objects.create(pk=1, title="Emma", owner=1)
    operation = api.get("schema").json()["paths"][f"/api/v1/{resource}"]["post"]
    examples = operation["requestBody"]["content"]["application/json"]["examples"]

    assert {"invoice", "remind", "lend", "anything", "ship.parcel", "ship_parcel"} <= set(examples)
    for example in examples.values():
        response = api.post(resource, example["value"])
        assert response.status_code == 201, response.text


@pytest.mark.timeout(600)
def test_schemathesis_finds_no_fault(live_server, api, tmp_path):
    # The lowest ids are the likeliest to be tried.
    Task.objects.filter(pk=invoice.enqueue(-1).pk).update(id=1)
    Schedule.objects.create(pk=1, name="often", task_name="remind", every=60)
    run_tasks()
    workers.register(1, {"hostname": "web", "pid": 7, "threads": 8, "async_tasks": 100})
    token = "t" * 32
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,"
    checks += "response_headers_conformance,response_schema_conformance,use_after_free"

    run = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{live_server.url}/api/v1/schema"),
            *("--seed=1", "--max-examples=15", "--generation-database=none", f"--checks={checks}"),
            *("--phases=examples,fuzzing", "--suppress-health-check=all", "--no-color"),
            "--request-timeout=60",
            f"--header=Cookie: sessionid={api.cookies['sessionid'].value}; csrftoken={token}",
            f"--header=X-CSRFToken: {token}",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert run.returncode == 0, run.stdout + run.stderr
    # It got past the login and the checks of input.
    assert Task.objects.count() > 1
