"""`released_rows.json` is what the first release stored when this task failed at its last book."""

import json
from pathlib import Path

from django.utils import timezone

from django_bgtasks.models import Checkpoint, Task
from tests.context.scripts import Work
from tests.testapp.models import Book


def test_its_steps_and_checkpoint_open_and_its_loops_start_over(script):
    Book.objects.bulk_create(Book(pk=key, title=title) for key, title in enumerate("abc", 1))
    work = Work()

    def export(task):
        task.step("token", work, "token")
        for book in task.iterate(Book.objects.all()):
            work(f"row {book.title}")
        for letter in task.iterate("abc", name="letters"):
            work(f"letter {letter}")
        for book in task.iterate(Book.objects.order_by("-title")):
            work(f"pinned {book.title}")

    def body(task):
        login = task.step("login", work, "login")
        task.step("export", export, task)
        return login, task.last_checkpoint

    run = script(body)
    stored = json.loads(Path(__file__).with_name("released_rows.json").read_text())
    Task.objects.update(terms=stored["terms"])
    for row in stored["checkpoints"]:
        Checkpoint.objects.create(task=run.task, updated_at=timezone.now(), **row)

    assert run.result() == ("login", {"page": (1, 2)})
    assert work == [
        *(f"{kind} {title}" for kind in ("row", "letter") for title in "abc"),
        *(f"pinned {title}" for title in "cba"),
    ]
