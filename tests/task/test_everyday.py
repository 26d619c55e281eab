"""The small calls and defaults that a product leans on."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync

from django_bgtasks import ais_queue_served, current_task, get_task, is_queue_served, options
from django_bgtasks.models import Schedule
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_worker, ago
from tests.store.schedules.making import fresh, make
from tests.testapp.tasks.hooks import count_down, heard, perishable

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def test_a_task_is_found_by_its_name_or_an_alias():
    assert get_task(heard.name) is get_task(" hooks.heard ") is heard
    with pytest.raises(LookupError, match=r"Did you mean 'hooks\.heard'"):
        get_task("hooks.haerd")


def test_a_queue_is_served_only_by_a_worker_that_takes_tasks(django_assert_num_queries):
    add_worker(queues={"mail": 1})
    add_worker(heartbeat_at=ago(600))
    add_worker(is_stopping=True)
    add_worker(is_stalled=True)

    with django_assert_num_queries(1):
        assert is_queue_served(" Mail")
    assert not is_queue_served("video")
    add_worker()
    assert async_to_sync(ais_queue_served)("video")


def test_a_task_knows_its_arguments_and_its_last_attempt():
    usual = count_down.enqueue(1, price=Decimal("1.10"))
    longer = count_down.using(retries=4).enqueue()
    run_tasks()

    assert usual.join().result == (3, (1,), {"price": Decimal("1.10")})
    assert longer.join().result == (5, (), {})


def test_a_plain_call_has_no_arguments_or_retries_to_report():
    task = current_task()

    assert (task.args, task.kwargs, task.retries_left) == ((), {}, 0)


@pytest.mark.parametrize("run_after", [None, 3600, datetime(2100, 1, 1, tzinfo=UTC)])
def test_the_decorators_expiry_counts_from_when_a_call_is_due(run_after):
    task = perishable.using(run_after=run_after).enqueue()

    assert task.expires_at - task.run_after == timedelta(seconds=60)


def test_a_late_call_still_gets_its_whole_expiry():
    task = perishable.using(run_after=datetime(2000, 1, 1, tzinfo=UTC)).enqueue()

    assert task.expires_at - task.created_at == timedelta(seconds=60)


def test_each_run_of_a_schedule_gets_the_decorators_expiry():
    task = make(task=perishable).run_now()

    assert task.expires_at - task.run_after == timedelta(seconds=60)


def test_none_means_the_default_for_every_option():
    changed = perishable.using(priority=5, timeout=1, expires=False, limit_key=False, title="x")
    reset = changed.using(**dict.fromkeys(options.USING))

    assert repr(reset.prepare()) == repr(perishable.prepare()) != repr(changed.prepare())


def test_false_switches_off_what_the_decorator_gave():
    switched_off = perishable.using(expires=False, limit_key=False)
    first, second = switched_off.enqueue(1), switched_off.enqueue(2)

    assert (first.expires_at, first.limit_key) == (None, second.limit_key)


def test_none_in_a_schedule_means_the_default_unless_an_earlier_version_stored_it():
    nulls = {"timeout": None, "limit_key": None}
    schedule = make(task=perishable, options=nulls)
    assert fresh(schedule).run_now().terms is None

    Schedule.rows.update(options=nulls)
    fresh(schedule).kwargs = {"key": 1}
    schedule.save()

    switched_off = perishable.using(timeout=False, limit_key=False).enqueue()
    assert fresh(schedule).run_now().terms == switched_off.terms
