"""Random histories of the store, each step checked against the model.

For a longer search: `STATE_MACHINE_EXAMPLES=2000 pytest tests/store/state_machine`.
"""

import os

import pytest
from hypothesis import HealthCheck, Phase
from hypothesis import settings as search
from hypothesis.stateful import run_state_machine_as_test

from tests.store.state_machine.actions import Actions
from tests.store.state_machine.machine import Machine
from tests.store.state_machine.model import Task

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def workers_fall_silent_only_when_told(settings):
    settings.BGTASKS = {"DEAD_AFTER": 3600}


@pytest.mark.timeout(3600)
def test_no_history_loses_a_task_or_lets_a_stale_claim_write():
    run_state_machine_as_test(
        Machine,
        settings=search(
            max_examples=int(os.environ.get("STATE_MACHINE_EXAMPLES", 25)),
            stateful_step_count=80,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
        ),
    )


def dependant_of_a_succeeded_task(actions):
    actions.enqueue(parent := Task(None, "plain"))
    actions.record(actions.claim(actions.worker_ids[0], "default", 1), ["succeeds"])
    actions.enqueue(dependant := Task(None, "plain", parents=[parent]))
    return dependant


def test_deleting_a_succeeded_parent_lets_its_new_dependant_run():
    actions = Actions()
    dependant = dependant_of_a_succeeded_task(actions)
    actions.operate("delete", dependant.parents)
    actions.settle()
    assert actions.rows(dependant).get().status == "ready"


def test_a_retried_dependant_does_not_sit_out_its_old_backoff():
    actions = Actions()
    dependant = dependant_of_a_succeeded_task(actions)
    actions.settle()
    actions.record(actions.claim(actions.worker_ids[0], "default", 1), ["retries later"])
    actions.operate("cancel", [dependant])
    actions.operate("retry", [dependant])
    actions.settle()
    assert actions.rows(dependant).get().status == "ready"
