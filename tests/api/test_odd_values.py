"""Whatever a field holds, the answer is a success or a 400 that names a field."""

from urllib.parse import quote

import pytest
from django.db import transaction

from django_bgtasks import options
from django_bgtasks.models import Schedule
from django_bgtasks.presentation import filters
from django_bgtasks.scheduling import timetable
from tests.testapp.tasks.outside import private

ODD = [
    *("null", "true", "0", "-1", "1.5", "1e-300", "1e308", "-1e308", "9" * 400, "-" + "9" * 400),
    *('""', '"\\u0000"', '"{"', '"{values!z}"', '"²"', '"😀"', '"-P1D"', '"P999999999D"'),
    *('"0001-01-01T00:00+14:00"', '"9999-12-31T23:59-14:00"', f'"{"9" * 5000}"'),
    *("[[]]", '{"": {}}', "[" * 900 + "]" * 900),
]


def body_of(fields):
    return "{" + ", ".join(f'"{name}": {text}' for name, text in fields.items()) + "}"


def assert_is_no_fault(response):
    assert response.status_code in (200, 201, 400, 409)
    assert response.status_code != 400 or "detail" not in response.json()


@pytest.mark.parametrize("field", ["name", "args", "kwargs", *options.USING])
def test_in_a_new_task(api, field):
    for text in ODD:
        assert_is_no_fault(api.post("tasks", body_of({"name": '"anything"', field: text})))


@pytest.mark.parametrize("parameter", ["at", "gap", "days"])
def test_in_an_argument(api, parameter):
    for text in ODD:
        body = body_of({"name": '"remind"', "kwargs": body_of({parameter: text})})
        assert_is_no_fault(api.post("tasks", body))


@pytest.mark.parametrize("field", [*timetable.RULES, "args", "kwargs", "status"])
def test_in_a_schedule(api, field):
    row = Schedule.objects.create(name="x", task_name="anything", every=60)
    for text in ODD:
        with transaction.atomic():
            assert_is_no_fault(api.patch(f"schedules/{row.pk}", body_of({field: text})))
            transaction.set_rollback(True)


@pytest.mark.parametrize("name", [*filters.FILTERS, "cursor"])
def test_in_a_query(api, name):
    private.enqueue()
    for text in ODD:
        value = text.strip('"').replace("\\u0000", "\0")
        assert_is_no_fault(api.get(f"tasks?{name}={quote(value)}"))
