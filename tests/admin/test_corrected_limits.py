"""A corrected task is held by the limit that it would have had with those arguments."""

import pytest

from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.admin import sync_account

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def correct(operator, task, **typing):
    run_tasks()
    operator.open(f"task/{task.pk}/correct/").press("Save and retry", typing=typing)
    return Task.objects.get(pk=task.pk)


@pytest.mark.parametrize("template", ["shared", "region of {account}", None])
def test_a_limit_key_given_by_using_outlives_a_correction(operator, template):
    function = sync_account.using(limit_key=template)

    task = correct(operator, function.enqueue(1, "t"), account="2")

    assert (task.status, task.args) == ("waiting", (2, "t"))
    assert task.limit_key == function.enqueue(2, "t").limit_key


def test_a_template_that_the_code_no_longer_takes_leaves_the_key_as_it_was(operator, monkeypatch):
    before = sync_account.using(limit_key="region of {account}").enqueue(1, "t")
    monkeypatch.setattr(sync_account.definition, "declared", {"retries": 0})

    task = correct(operator, before, account="2")

    assert (task.args, task.limit_key) == ((2, "t"), before.limit_key)


@pytest.mark.parametrize("template", ["shared", "region of {account}", False])
def test_a_corrected_task_takes_turns_under_its_new_key(operator, template):
    function = sync_account.using(fair_key=template)

    task = correct(operator, function.enqueue(1, "t"), account="2")

    assert task.fair_key == function.enqueue(2, "t").fair_key
