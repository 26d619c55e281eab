"""openapi-python-client builds a working client from the schema."""

import importlib
import subprocess
import sys

import pytest

from django_bgtasks.models import Schedule, Task

pytestmark = pytest.mark.once


@pytest.fixture
def generated(api, tmp_path, monkeypatch):
    """`generated("models")` imports that module of a freshly generated client."""
    (tmp_path / "schema.json").write_bytes(api.get("schema").content)
    (tmp_path / "config.json").write_text('{"post_hooks": []}')
    run = subprocess.run(
        [
            *(sys.executable, "-m", "openapi_python_client", "generate", "--fail-on-warning"),
            *("--path=schema.json", "--config=config.json", "--meta=none", "--output-path=remote"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name: importlib.import_module(f"remote.{name}")


def test_a_generated_client_creates_and_reads_tasks_and_schedules(
    generated, live_server, admin_user
):
    models = generated("models")
    client = generated("client").Client(live_server.url, httpx_args={"auth": ("admin", "password")})

    def call(operation, *args, **kwargs):
        return generated(f"api.{operation}").sync(*args, client=client, **kwargs)

    with client:
        kwargs = models.NewTaskInvoiceKwargs(order_id=7, note="hi")
        body = models.NewTaskInvoice(models.NewTaskInvoiceName.INVOICE, kwargs=kwargs, priority=5)
        task = call("tasks.get_task", call("tasks.create_task", body=body).id)
        [listed] = call("tasks.list_tasks", status="ready").results

        address = {"street": "Mill Lane", "email": "a@b", "floors": []}
        kwargs = {"to": address, "size": [1, 2], "speed": "fast"}
        body = models.NewScheduleShipParcel.from_dict(
            {
                "name": "x",
                "task_name": "ship.parcel",
                "every": "5m",
                "kwargs": kwargs | {"grams": 60},
            }
        )
        schedule = call("schedules.get_schedule", call("schedules.create_schedule", body=body).id)
        off = models.ScheduleChange(status=models.ScheduleChangeStatus.OFF)
        switched = call("schedules.change_schedule", schedule.id, body=off)
        refused = call("tasks.list_tasks", status="done")

    row = Task.objects.get()
    assert (task.id, listed.id, task.created_at) == (row.pk, row.pk, row.created_at)
    assert (task.kwargs.to_dict(), task.priority) == ({"order_id": 7, "note": "hi"}, 5)
    assert (schedule.every, schedule.status, switched.status) == (300, "on", "off")
    assert Schedule.objects.get().kwargs["size"] == (1, 2)
    assert list(refused.to_dict()) == ["status"]
