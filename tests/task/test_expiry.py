"""A task that would expire before its own start is a mistake, and is refused."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ValidationError

from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.testing import run_tasks
from tests.store.schedules.making import make
from tests.testapp.tasks.basics import echo

pytestmark = [pytest.mark.django_db, pytest.mark.once]

HOUR = timedelta(hours=1)
PAST, FUTURE = datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
# The clocks go back at three, so 02:15 comes again after 02:45.
REPEATED = datetime(2100, 10, 31, 2, 45, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    ("run_after", "expires"),
    [(3600, 60), (HOUR, 3600), (60, 0), (FUTURE, HOUR), (FUTURE, FUTURE), (FUTURE, PAST)],
)
def test_an_expiry_that_is_not_after_the_start_is_refused(run_after, expires):
    with pytest.raises(InvalidOption, match="could never run"):
        echo.using(run_after=run_after, expires=expires)
    with pytest.raises(InvalidOption, match="could never run"):
        echo.using(expires=expires).using(run_after=run_after)


@pytest.mark.parametrize(
    ("run_after", "expires"),
    [
        (3600, 3660),
        (PAST, 60),
        (60, FUTURE),
        (FUTURE, FUTURE + HOUR),
        (REPEATED, REPEATED.replace(minute=15, fold=1)),
    ],
)
def test_an_expiry_after_the_start_lets_the_task_run(run_after, expires):
    task = echo.using(run_after=run_after, expires=expires).enqueue()
    run_tasks(delayed=True)

    assert task.join().status == "succeeded"


def test_a_delay_that_runs_past_a_fixed_deadline_just_expires():
    task = echo.using(run_after=60, expires=PAST).enqueue()
    run_tasks(delayed=True)

    assert (task.join().status, task.error.type) == ("cancelled", "TaskExpired")


def test_a_schedule_whose_runs_would_all_expire_is_refused():
    with pytest.raises(ValidationError, match=r"options.*could never run"):
        make(options={"run_after": 3600, "expires": 60})
