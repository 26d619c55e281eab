"""DBOS Transact. Each task is a workflow, and its tables are in the trial's database."""

import json
import os
import sys
import threading

import django
from dbos import DBOS, DBOSClient, DebouncerClient
from django.db import connection

from benchmarks.contenders import PYTHON, Contender

django.setup()  # Its worker is not a management command.

from benchmarks.project import bodies  # noqa: E402

URL = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**connection.settings_dict)
QUEUE = "benchmarks"
# Its SQL function is quicker than its Python client, which also has no bulk call.
ENQUEUE = "SELECT dbos.enqueue_workflow(%s, %s, ARRAY[to_json(%s)])"
ENQUEUE_MANY = """
    SELECT dbos.enqueue_workflow(%s, %s, ARRAY[to_json(n)], queue_partition_key => (n %% %s)::text)
    FROM generate_series(%s::int, %s::int) AS n"""

for name in ("noop", "async_noop", "insert"):
    DBOS.workflow(name=name)(getattr(bodies, name))
step = DBOS.step()(bodies.noop)


@DBOS.workflow(name="take_steps")
def take_steps(count):
    for number in range(count):
        step(number)


@DBOS.workflow(name="nap")
def nap(number):
    bodies.noop(2 * number)
    DBOS.sleep(bodies.NAP)
    bodies.noop(2 * number + 1)


def launch() -> None:
    """With no Conductor key and no OTLP endpoint, it talks to nothing but the database."""
    DBOS(
        config={
            "name": "benchmarks",
            "system_database_url": URL,
            "application_version": "1",
            # Processes with the same id would recover each other's workflows.
            "executor_id": str(os.getpid()),
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()


class Dbos(Contender):
    def prepare(self):
        launch()  # This creates its tables.
        DBOS.destroy()
        self.client = DBOSClient(system_database_url=URL)

    def worker_commands(self, processes=1, poll=0.01, **limits):
        # It learns of new workflows only by polling, and the default is a second.
        return [
            [*PYTHON, __name__, json.dumps({"polling_interval_sec": poll, **limits})]
        ] * processes

    def enqueue_each(self, body, numbers):
        for number in numbers:
            connection.cursor().execute(ENQUEUE, [body, QUEUE, number])

    def enqueue_bulk(self, body, numbers, keys=None):
        connection.cursor().execute(ENQUEUE_MANY, [body, QUEUE, keys, numbers[0], numbers[-1]])

    def enqueue_keyed(self, feature, numbers, keys):
        # The feature is a setting of the queue, which the entry gives to the worker.
        self.enqueue_bulk("noop", numbers, keys)

    def debounce(self, calls, seconds):
        debouncer = DebouncerClient(self.client, {"workflow_name": "noop", "queue_name": QUEUE})
        for key, number in calls:
            debouncer.debounce(str(key), seconds, number)

    def count_waiting(self):
        return len(self.client.list_workflows(load_input=False, load_output=False))


contender = Dbos()

if __name__ == "__main__":
    launch()
    DBOS.register_queue(QUEUE, **json.loads(sys.argv[1]))
    threading.Event().wait()
