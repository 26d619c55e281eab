"""A model that inherits from another has a relation as its key. So has `Progress`."""

from django.utils import timezone

from django_bgtasks.models import Progress

FIRST = 10**9


def add_row(key):
    Progress.objects.create(task_id=key, done=0, message="listed", updated_at=timezone.now())


def test_a_loop_that_adds_rows_to_its_own_table_ends(script):
    rows = Progress.objects.filter(message="listed")
    for key in range(FIRST, FIRST + 3):
        add_row(key)

    def body(task):
        for row in task.iterate(rows, chunk_size=2):
            assert row.pk < FIRST + 3
            add_row(row.pk + 3)

    script(body).result()
    assert rows.count() == 6
