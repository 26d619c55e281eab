"""Which queues a worker serves, given names, patterns and exclusions."""

import pytest

from django_bgtasks import Worker, enqueue_many, is_queue_served
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task, WorkerProcess
from tests.testapp.tasks.basics import echo, mark
from tests.waiting import wait_until

pytestmark = [pytest.mark.once, pytest.mark.django_db(transaction=True)]

QUEUES = {"default", "shop", "shop-eu", "shop-us", "shop.eu", "old-shop-eu", "tenant[1]"}


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({"queues": " Shop-* , default"}, {"shop-eu", "shop-us", "default"}),
        ({"queues": ["shop?eu"]}, {"shop-eu", "shop.eu"}),
        ({"queues": {"shop-[a-m]*": 2, "tenant[1]": 1}}, {"shop-eu", "tenant[1]"}),
        ({"queues": "shop*", "exclude_queues": "*-US, shop"}, {"shop-eu", "shop.eu"}),
        ({"queues": "shop*", "exclude_queues": "shop?"}, {"shop", "shop-eu", "shop-us", "shop.eu"}),
        ({"exclude_queues": ["*shop*"]}, {"default", "tenant[1]"}),
        ({"exclude_queues": ""}, QUEUES),
    ],
)
def test_a_worker_runs_the_queues_that_match_and_no_others(options, served):
    enqueue_many(echo.using(queue_name=name).prepare() for name in QUEUES)

    Worker(burst=True, **options).run()

    assert {task.queue_name for task in Task.objects.filter(status="succeeded")} == served


@pytest.mark.parametrize("queues", ["*,shop-*:3", "shop-*:3,*", "shop-e*:9,shop-eu:3,default"])
def test_the_most_specific_entry_gives_a_queue_its_weight(ledger, queues):
    for name in ("shop-eu", "default"):
        enqueue_many(mark.using(queue_name=name).prepare(name) for _ in range(60))

    with Worker(queues=queues, threads=1, prefetch=1):
        ledger.wait_for("start", 60)

    assert 40 <= [entry.label for entry in ledger.entries("start")][:60].count("shop-eu") <= 50


def test_a_queue_that_appears_later_is_served_and_reported_so(start_worker):
    start_worker("--queues", "shop-*", "--exclude-queues", "shop-us")
    wait_until(WorkerProcess.objects.exists)

    left = [echo.using(queue_name=name).enqueue() for name in ("shop-us", "default")]
    assert echo.using(queue_name="shop-new").enqueue(7).join(60).result == 7

    assert set(Task.objects.filter(status="ready")) == set(left)
    assert [is_queue_served(name) for name in ("shop-new", "shop-us", "x")] == [True, False, False]


@pytest.mark.parametrize(
    ("queues", "excluded"), [("mail", "mail"), ("shop-eu,mail", "shop-*"), (None, "*")]
)
def test_excluding_a_queue_that_is_asked_for_is_an_error(queues, excluded):
    with pytest.raises(InvalidOption, match="leaves nothing of"):
        Worker(queues=queues, exclude_queues=excluded)
