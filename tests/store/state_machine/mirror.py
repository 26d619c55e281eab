"""The model and the database side by side, and the housekeeping that moves both."""

from operator import attrgetter

from django.db import connection

from django_bgtasks.db.fields import Now
from django_bgtasks.db.sql import fetch
from django_bgtasks.models import Task as TaskRow
from django_bgtasks.store import next_due, prune
from django_bgtasks.worker.supervisor.housekeeping import HOUSEKEEPING_STEPS
from tests.store.state_machine.model import CONCURRENCY, Model, Task

LONG = 7200.0
COLUMNS = ("claim", "attempts", "failures", "crashes", "cancel_requested")
as_row = attrgetter("state", *COLUMNS, "result", "progress", "checkpoint")


def read_rows():
    """Return each task as `as_row` would. This runs after every step, so it spares the ORM."""
    rows = fetch(f"""
        SELECT id, CASE status WHEN 'waiting' THEN waiting_for ELSE status END,
            {", ".join(COLUMNS)}, encoded_result,
            (SELECT done FROM bgtasks_progress WHERE task_id = task.id),
            (SELECT value FROM bgtasks_checkpoint WHERE task_id = task.id AND name = 'checkpoint')
        FROM bgtasks_task AS task""")
    return {row[0]: tuple(row[1:]) for row in rows}


class Mirror:
    def __init__(self):
        self.model = Model()
        with connection.cursor() as cursor:
            for table in connection.introspection.django_table_names(only_existing=True):
                if table.startswith("bgtasks_"):
                    cursor.execute(f"DELETE FROM {table}")

    def rows(self, *tasks):
        return TaskRow.rows.filter(pk__in=[task.id for task in tasks])

    def backdate(self, task, column):
        assert self.rows(task).update(**{column: Now(-LONG)}) == 1

    def states(self):
        return {task_id: row[0] for task_id, row in read_rows().items()}

    def compare(self):
        """Every task is there, as the model has it, and nothing else is."""
        stored = read_rows()
        self._adopt_alerts(stored)
        assert stored == {task.id: as_row(task) for task in self.model.tasks.values()}
        assert all(self.model.slots_taken(key) <= CONCURRENCY for key in (0, 1))
        in_turns = {task.id for task in self.model.having("ready", "limit") if task.fair_key}
        assert {task_id for (task_id,) in fetch("SELECT id FROM bgtasks_turn")} == in_turns

    def do_chore(self, name):
        """Run one batch of housekeeping."""
        if moved := HOUSEKEEPING_STEPS[name]():
            self.follow(name)
        return moved

    def follow(self, cause):
        """Move the model's tasks to where the rows are, if it allows each move."""
        states = self.states()
        moves = [(task, states[task.id]) for task in self.model.tasks.values()]
        # A success hands its slot on before it frees its dependants. Otherwise parents come first,
        # as one batch may act on what it has just done to them.
        moves.sort(key=lambda move: (move[0].state != "limit", move[0].id))
        for task, state in moves:
            if state != task.state:
                assert state in self.model.open_moves(task), f"{cause} made {task} {state}"
                self.model.move(task, state)
        self._adopt_alerts(states)

    def settle(self):
        """Keep house until there is nothing to do. No task may then be left behind."""
        self._adopt_alerts(self.states())
        for _ in range(100):
            due_in = next_due.read()._asdict()
            if not sum(self.do_chore(name) for name in HOUSEKEEPING_STEPS if due_in[name] <= 0):
                break
        else:
            raise AssertionError("Housekeeping never comes to rest.")
        assert not [task for task in self.model.tasks.values() if self.model.open_moves(task)]

    def prune(self):
        model = self.model
        old = [task for task in model.tasks.values() if task.is_old]
        # It stays for a dependant that will run or that someone may retry, unless that goes too.
        unfinished = {t: [d for d in model.dependants(t) if d.state != "succeeded"] for t in old}
        prune.prune()
        states = self.states()
        for task in old:
            if task.id in states:
                assert unfinished[task], f"{task} was kept for nobody"
            else:
                assert all(each in old for each in unfinished[task]), f"{task} was still needed"
                model.forget(task)
            task.is_old = False

    def _adopt_alerts(self, states):
        """Each failure enqueues its `on_failure` task once, and each end its `on_end` task."""
        new = states.keys() - self.model.tasks.keys()
        about = {row.pk: row.args[0].pk for row in TaskRow.rows.filter(pk__in=new)}
        owed, self.model.alerts_owed = self.model.alerts_owed, []
        assert sorted(about.values()) == sorted(task.id for task in owed)
        for task_id in sorted(new):
            alert = self.model.add(Task(task_id, "alert", even_if_failed=True))
            alert.parents = [task for task in owed if task.id == about[task_id]]
