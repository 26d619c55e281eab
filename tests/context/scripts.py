"""Tasks whose body a test writes in place, run one attempt at a time through the real code."""

from inspect import iscoroutinefunction

from django_bgtasks import background_task, current_task
from django_bgtasks.testing import run_tasks
from tests.testapp.models import Book


class Flaky(Exception):
    pass


@background_task
def scripted():
    return Script.body(current_task())


@background_task
async def scripted_async():
    return await Script.body(current_task())


@background_task(atomic=True)
def scripted_atomic():
    return Script.body(current_task())


class Script:
    def __init__(self, body, *, atomic=False, **options):
        Script.body = body
        runner = scripted_async if iscoroutinefunction(body) else scripted
        self.task = (scripted_atomic if atomic else runner).using(**options).enqueue()

    def attempt(self):
        self.task.run_now()
        run_tasks()
        self.task.refresh_from_db()
        return self.task

    def to_the_end(self):
        for _ in range(30):
            if self.attempt().has_ended:
                return self.task
        raise AssertionError("The task is retried without end.")

    def result(self, *also_raised):
        task = self.to_the_end()
        assert task.status == "succeeded", task.error.traceback or task.error.message
        errors = {error.type.rpartition(".")[2] for error in task.errors.all()}
        assert errors <= {"Flaky", *also_raised}
        return task.result

    def refusal(self):
        """Return the message of a misuse, which must fail the task at once."""
        task = self.attempt()
        assert (task.status, task.error.type) == ("failed", "Unresumable")
        return task.error.message


class Work(list):
    """Records each piece of work that is done. The `flaky` ones raise the first time."""

    def __init__(self, *flaky):
        self.flaky = list(flaky)

    def __call__(self, piece):
        if piece in self.flaky:
            self.flaky.remove(piece)
            raise Flaky
        self.append(piece)
        return piece


def shelve(titles, owner=0):
    Book.objects.bulk_create(Book(title=title, owner=owner) for title in titles)
