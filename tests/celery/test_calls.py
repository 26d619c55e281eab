"""Celery's calls become ordinary tasks, and `run_tasks()` runs them as Celery's worker would."""

import asyncio
import json
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from uuid import UUID

import pytest
from celery import chord
from celery.exceptions import Reject, TaskRevokedError
from django.db import OperationalError, transaction
from django.db.transaction import TransactionManagementError
from django.urls import reverse
from django.utils import timezone
from kombu import Exchange, Queue
from kombu.exceptions import ContentDisallowed, EncodeError
from kombu.serialization import register, register_json

from django_bgtasks import registry
from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.celery import project
from tests.celery.project import add, app, describe, echo

pytestmark = pytest.mark.django_db


@pytest.fixture
def make_app():
    """Makes another app on this broker, for the settings that Celery reads only once."""
    made = []

    def make(**conf):
        made.append(other := type(app)("other", set_as_current=False, fixups=[]))
        other.conf.update(broker_url="bgtasks://", result_backend="bgtasks://", **conf)
        return other

    yield make
    for other in made:
        other.conf.broker_url = "memory://"


def declare(other, name, function, **options):
    @other.task(name=name, shared=False, **options)
    def task(*args):
        return function(*args)

    return task


def test_a_call_is_a_task_with_its_own_name_arguments_and_result():
    result = add.delay(2, y=3)

    task = Task.objects.for_ref(result.id).get()
    assert (task.name, task.args, task.kwargs) == (add.name, (2,), {"y": 3})
    assert (task.queue_name, result.state) == ("celery", "PENDING")
    assert run_tasks() == 1
    assert (result.get(), result.state, Task.objects.get().result) == (5, "SUCCESS", 5)
    assert result.date_done == Task.objects.get().finished_at


def test_a_call_rolls_back_with_its_transaction(django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks(execute=True):
        with transaction.atomic():
            add.delay(1, 1)
            add.delay_on_commit(2, 2)
            transaction.set_rollback(True)
        add.delay_on_commit(3, 3)

    assert [task.args for task in Task.objects.all()] == [(3, 3)]


@pytest.mark.parametrize(
    "value",
    [
        None,
        False,
        "é\0\ud800",
        2**80,
        math.inf,
        {"$t": "set", "v": [1]},
        [Decimal("1.10"), UUID(int=7), datetime(2030, 1, 2, tzinfo=UTC), b"\xff"],
        "celery.exceptions.Ignore",
        pytest.param("x" * 1_100_000, id="large"),
    ],
    ids=ascii,
)
def test_values_arrive_and_return_as_on_any_broker(value):
    result = echo.delay(value)

    run_tasks(raise_failures=True)

    assert result.get() == value


def test_the_request_has_the_id_headers_and_route_of_the_call():
    options = {"task_id": "Mine", "headers": {"tenant": 7}, "queue": "Mail", "priority": 3}
    result = describe.apply_async(**options)

    run_tasks(queues="mail")

    request = result.get()
    assert (request["id"], request["root_id"], request["retries"]) == ("Mine", "Mine", 0)
    assert request["headers"] == {"tenant": 7}
    assert request["delivery_info"] == {
        "exchange": "",
        "routing_key": "Mail",
        "priority": 3,
        "redelivered": False,
    }
    assert not request["called_directly"]
    assert app.AsyncResult("mine").state == "PENDING"


def test_countdown_and_eta_wait_in_the_database():
    eta = timezone.now() + timedelta(hours=2)
    results = [add.apply_async((1, 1), countdown=3600), add.apply_async((2, 2), eta=eta)]

    assert run_tasks() == 0
    assert Task.objects.for_ref(results[1].id).get().run_after == eta
    run_tasks(delayed=True)
    assert [result.get() for result in results] == [2, 4]


def test_an_expired_call_is_revoked(ledger):
    result = add.apply_async((1, 1), expires=timezone.now() - timedelta(hours=1))

    run_tasks()

    with pytest.raises(TaskRevokedError, match="expired"):
        result.get()
    assert ledger.count("signal", name="task_revoked") == 1
    assert ledger.count("signal", name="task_prerun") == 0


@pytest.mark.once
@pytest.mark.parametrize(
    ("conf", "order"), [({}, [0, 3, 9]), ({"task_queue_max_priority": 10}, [9, 3, 0])]
)
def test_priorities_run_as_on_redis_unless_a_queue_is_set_up_for_rabbitmq(make_app, conf, order):
    ran = []
    task = declare(make_app(**conf), "ranked", ran.append)
    for priority in (3, 9, 0):
        task.apply_async([priority], priority=priority)

    run_tasks()

    assert ran == order


@pytest.mark.once
def test_routes_and_topic_exchanges_choose_the_queue(make_app):
    media = Exchange("media", type="topic")
    other = make_app(
        task_queues=[Queue("celery"), Queue("video", media, "video.#"), Queue("img", media, "i.*")],
        task_routes={"mail.*": {"queue": "mail"}},
    )
    declare(other, "mail.send", lambda: None).delay()
    encode = declare(other, "encode", lambda: None)
    encode.apply_async(exchange="media", routing_key="video.hd")

    assert [task.queue_name for task in Task.objects.order_by("id")] == ["mail", "video"]
    with pytest.raises(LookupError, match="would be lost"):
        encode.apply_async(exchange="media", routing_key="audio")


@pytest.mark.once
def test_a_pickle_is_shown_but_decoded_only_if_it_is_accepted(make_app):
    refused = echo.apply_async([{1}], serializer="pickle")
    other = make_app(
        accept_content=["pickle"], task_serializer="pickle", result_serializer="pickle"
    )
    keep = declare(other, "keep", lambda *values: values)
    accepted = keep.apply_async([{1}, 2], compression="zlib")

    run_tasks()

    assert isinstance(refused.result, ContentDisallowed)
    assert Task.objects.for_ref(refused.id).get().status == "failed"
    assert accepted.get() == ({1}, 2)
    assert Task.objects.for_ref(accepted.id).get().args == ("{1}", 2)


@pytest.mark.once
def test_json_is_read_by_the_projects_own_decoder_and_only_if_it_is_accepted(make_app):
    refused = declare(make_app(accept_content=["pickle"]), "refusing", repr).delay(1.5)
    exact = declare(make_app(), "exact", repr).delay(1.5)

    register("exact", None, partial(json.loads, parse_float=Decimal), "application/json")
    try:
        run_tasks()
    finally:
        register_json()

    assert Task.objects.for_ref(exact.id).get().result == "Decimal('1.5')"
    assert "ContentDisallowed" in Task.objects.for_ref(refused.id).get().error_type


def test_a_sender_without_the_code_still_gets_the_tasks_own_options(make_app):
    other = make_app()
    results = [other.send_task("later") for _ in range(2)]
    declare(other, "later", lambda: "ran", rate_limit="1/h")

    run_tasks()

    assert [result.state for result in results] == ["SUCCESS", "PENDING"]
    run_tasks(delayed=True)
    assert results[1].get() == "ran"


def test_a_rate_limit_holds_tasks_back():
    results = [project.rated.delay() for _ in range(2)]

    run_tasks()

    assert [result.state for result in results] == ["SUCCESS", "PENDING"]


def test_a_failure_is_a_failed_task_that_an_operator_can_retry(ledger):
    result = project.fail_until_mended.apply_async([7], link_error=project.on_error.s())

    assert run_tasks() == 1

    task = Task.objects.get()
    assert (task.status, task.error.type, task.attempts) == ("failed", "ValueError", 1)
    assert "fail_until_mended" in task.error.traceback
    with pytest.raises(ValueError, match="not yet"):
        result.get()
    assert ledger.count("error callback", id=result.id) == 1
    ledger.record("mended")
    task.retry()
    run_tasks()
    assert app.AsyncResult(result.id).get() == 7


def test_a_retry_is_another_attempt_and_survives_the_rollback_that_it_causes():
    result = project.retry_in_transaction.delay(2, countdown=60)

    run_tasks()
    assert (result.state, Task.objects.get().status) == ("RETRY", "scheduled")
    run_tasks(delayed=True)

    task = Task.objects.get()
    assert (result.get(), task.attempts) == (2, 3)
    assert [error.type for error in task.errors.all()] == ["KeyError", "KeyError"]


@pytest.mark.filterwarnings("ignore:Exception raised outside body")
@pytest.mark.parametrize("loses_claim", [False, True])
def test_a_retry_that_meets_an_outage_makes_no_second_task(monkeypatch, loses_claim):
    def fail_to_store(*args, **kwargs):
        if loses_claim:
            Task.objects.update(claim=1)
        raise OperationalError("The server closed the connection.")

    monkeypatch.setattr(type(app.backend), "mark_as_retry", fail_to_store)
    project.retry_in_transaction.delay(2, countdown=60)

    run_tasks()

    assert [task.status for task in Task.objects.all()] == [
        "running" if loses_claim else "scheduled"
    ]


def test_only_celerys_own_retry_rules_apply(settings):
    settings.BGTASKS = {"RETRIES": 9}
    results = [project.autoretry.delay(), project.fail.delay()]

    run_tasks(delayed=True)

    assert [Task.objects.for_ref(each.id).get().attempts for each in results] == [2, 1]
    assert [type(each.result) for each in results] == [KeyError, ValueError]


def test_ignore_keeps_the_state_and_reject_does_as_it_is_told():
    ignored, unheard = project.ignore.delay(), app.send_task(project.unheard.name)
    requeued, dropped = project.reject.delay(True), project.reject.delay(False)

    run_tasks()

    assert (ignored.state, ignored.info) == ("PARKED", {"why": "later"})
    assert (unheard.state, Task.objects.for_ref(unheard.id).get().result) == ("PENDING", None)
    assert requeued.get() == "redelivered"
    assert isinstance(dropped.result, Reject)


def test_a_base_class_and_the_signals_see_each_task_once(ledger):
    result = project.audited.delay()

    run_tasks()

    assert result.get() == result.id
    assert [getattr(entry, "name", entry.event) for entry in ledger.entries()] == [
        *("before_task_publish", "after_task_publish", "task_received", "task_prerun"),
        *("call", "on_success", "task_success", "task_postrun"),
    ]


def test_a_result_that_cannot_be_encoded_fails_the_task(make_app):
    result = declare(make_app(), "odd", object).delay()

    run_tasks()

    assert isinstance(result.result, EncodeError)


def test_a_result_can_be_forgotten_and_is_not_undone_by_a_late_state():
    result = add.delay(1, 1)
    run_tasks()

    app.backend.store_result(result.id, None, "SENT")
    assert app.AsyncResult(result.id).state == "SUCCESS"
    result.forget()
    assert app.AsyncResult(result.id).state == "PENDING"


@pytest.mark.once
def test_another_result_back_end_hears_of_results_and_cancellations(make_app):
    other = make_app()
    other.conf.result_backend = "cache+memory://"
    double = declare(other, "double", lambda x: 2 * x)
    joined = chord([double.s(1), double.s(2)], declare(other, "sum", sum).s()).delay()
    cancelled = double.delay(3)

    Task.objects.for_ref(cancelled.id).cancel()
    run_tasks()

    assert (joined.get(), cancelled.state) == (6, "REVOKED")


def test_extended_results_come_from_the_row(make_app):
    result = declare(make_app(result_extended=True), "one", str).delay(1)

    run_tasks()

    assert (result.name, result.args, result.queue, result.retries) == ("one", [1], "celery", 0)


def test_an_eager_queue_runs_a_call_at_once(settings):
    settings.BGTASKS = {"EAGER": True}

    assert (add.s(1, 1) | project.total.si([2, 3])).delay().get() == 5


def test_waiting_inside_a_transaction_says_why_it_cannot_end():
    with pytest.raises(TransactionManagementError, match="run_tasks"):
        add.delay(1, 1).get()


def test_the_queues_own_ways_to_enqueue_reach_a_celery_task():
    registry.find(describe.name).task.enqueue()

    run_tasks(raise_failures=True)

    request = Task.objects.get().result
    assert UUID(request["id"])
    assert app.AsyncResult(request["id"]).state == "SUCCESS"


@pytest.mark.django_db(transaction=True)
def test_async_code_can_call_and_ask():
    async def view():
        return add.delay(1, 1).state

    assert asyncio.run(view()) == "PENDING"
    assert run_tasks() == 1


@pytest.mark.once
def test_the_admin_shows_arguments_and_masks_secrets(admin_client):
    echo.delay("a-visible-value", password="hunter2")
    run_tasks()

    page = admin_client.get(
        reverse("admin:django_bgtasks_task_change", args=[Task.objects.get().pk])
    )

    assert "a-visible-value" in page.text
    assert "hunter2" not in page.text
