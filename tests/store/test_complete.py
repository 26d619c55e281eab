"""A batch of outcomes changes its own tasks, and none that lie between them."""

import pytest

from django_bgtasks import codec, enqueue_many
from django_bgtasks.models import Task
from django_bgtasks.store import claim, complete
from django_bgtasks.store.attempt import Outcome, Verdict
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize("ended", [[0, 1, 2, 3, 4, 5], [5, 0, 2, 3], [1, 2, 4], [5, 0]])
def test_successes_from_two_claims_leave_their_neighbours_running(ended):
    enqueue_many(echo.prepare() for _ in range(6))
    request = claim.Request(queue_name="default", limit=3)
    attempts = claim.claim(request).attempts + claim.claim(request).attempts
    for number in ended:
        attempts[number].outcome = Outcome(Verdict.SUCCEEDED, result=codec.encode(number))

    assert complete.record([attempts[number] for number in ended]) == ([], [], [])

    assert [(task.status, task.result) for task in Task.objects.order_by("id")] == [
        ("succeeded", number) if number in ended else ("running", None) for number in range(6)
    ]
