"""What debouncing costs the application, and how punctual the run after a burst is."""

from time import monotonic

from benchmarks.case import case, growing
from django_bgtasks import background_task, enqueue_many
from django_bgtasks.models import Task

WAIT = 0.5


@background_task(debounce=3600, debounce_max=7200, unique="{key}")
def save_draft(key: int, version: int):
    return version


def calls_a_second(count: int, enqueue) -> float:
    began = monotonic()
    enqueue(range(count))
    return count / (monotonic() - began)


@case("debounce", "Debounced calls, in calls/s", growing(200, 2_000))
def debounce(trial):
    ways = {
        "first of a burst": lambda keys: [save_draft.enqueue(key, 0) for key in keys],
        "later in a burst": lambda keys: [save_draft.enqueue(key, 1) for key in keys],
        "all with one key": lambda versions: [save_draft.enqueue(0, each) for each in versions],
        "`enqueue_many`": lambda keys: enqueue_many(save_draft.prepare(key, 2) for key in keys),
    }
    figures = {way: calls_a_second(trial.size, enqueue) for way, enqueue in ways.items()}
    assert Task.objects.count() == trial.size

    soon = save_draft.using(debounce=WAIT)
    with trial.workers():
        soon.enqueue(0, 3).join(timeout=60)
        task = [soon.enqueue(1, version) for version in range(10)][-1]
        due = task.run_after
        assert task.join(timeout=60).result == 9
    return figures | {"ms late": (task.started_at - due).total_seconds() * 1000}
