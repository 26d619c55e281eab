"""Walks along one index each, so that reading the task table never costs more than a window."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import F, Lookup, Q, QuerySet

from django_bgtasks.db import clock
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.db.sql import distinct_sql, fetch_by_index
from django_bgtasks.models import Task
from django_bgtasks.status import Status

# The statuses that share the index on status and id.
ASIDE = (Status.WAITING, Status.SCHEDULED, Status.FAILED, Status.CANCELLED)


class _Equals(Lookup):
    """`=`, in a form that keeps the column in PostgreSQL's sort order.

    Given a plain `=` it orders by id alone, and may walk the primary key through all history.
    """

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        column, _ = self.process_lhs(compiler, connection)
        value, params = self.process_rhs(compiler, connection)
        right = f"ANY(ARRAY[{value}])" if connection.vendor == "postgresql" else value
        return f"{column} = {right}", params


@dataclass(frozen=True)
class Scan:
    """A stretch of an index: its condition, and the columns in the index's order."""

    where: Q = field(default_factory=Q)
    order: tuple[str, ...] = ("id",)

    def rows(self, *, backwards: bool = False) -> "QuerySet[Task]":
        order = [f"-{column}" if backwards else column for column in self.order]
        return Task.rows.filter(self.where).order_by(*order)


def by_id_within(column: str, value: object) -> Scan:
    """The tasks with one value in a column that leads an index ending in id."""
    return Scan(Q(_Equals(F(column), value)), (column, "id"))


def aside(status: str) -> Scan:
    return by_id_within("status", str(status))


def ready(queue_name: str | None = None, claim_order: int | None = None) -> Scan:
    where = Q(status=Status.READY.value)
    if queue_name is not None:
        where &= Q(queue_name=queue_name)
    if claim_order is not None:
        where &= Q(_Equals(F("claim_order"), claim_order))
    return Scan(where, ("queue_name", "claim_order", "id"))


def running() -> Scan:
    return Scan(Q(status=Status.RUNNING.value), ("worker_id",))


def ended(name: str) -> Scan:
    return Scan(Q(name=name, prune_at__isnull=False), ("name", "prune_at"))


def sql_of(rows: "QuerySet[Any, Any]") -> tuple[str, tuple[Any, ...]]:
    sql, params = rows.query.get_compiler(queue_alias()).as_sql()
    return sql, tuple(params)


def read(rows: "QuerySet[Any, Any]") -> list[Any]:
    """Return the rows of a `values_list()` as the driver gives them, whatever the statistics."""
    return fetch_by_index(*sql_of(rows))


class Lane(NamedTuple):
    """The ready tasks of one queue and priority, which are in the order of their ids."""

    queue_name: str
    claim_order: int
    # Of its first task, in seconds.
    waited: float


def ready_lanes() -> list[Lane]:
    vendor = queue_connection().vendor
    rows = "FROM bgtasks_task WHERE status = 'ready'"
    if vendor == "mysql":
        lanes = f"""WITH lane AS (
            SELECT queue_name AS queue, claim_order AS place {rows} GROUP BY queue_name, claim_order
        )"""
    else:
        first = "ORDER BY claim_order, id LIMIT 1"
        lanes = f"""WITH RECURSIVE lane(queue, place) AS (
            SELECT value, (SELECT claim_order {rows} AND queue_name = value {first})
            FROM ({distinct_sql("queue_name", "status = 'ready'")}) AS queues
            UNION ALL
            SELECT queue, (
                SELECT claim_order {rows} AND queue_name = queue AND claim_order > place {first}
            ) FROM lane WHERE place IS NOT NULL
        )"""
    is_place = "= ANY(ARRAY[place])" if vendor == "postgresql" else "= place"
    heads = fetch_by_index(f"""{lanes}
        SELECT queue, place, (
            SELECT -{clock.until_sql(vendor, "run_after")} {rows}
            AND queue_name = queue AND claim_order {is_place} ORDER BY claim_order, id LIMIT 1
        ) FROM lane WHERE place IS NOT NULL""")
    return [Lane(queue, place, float(waited or 0)) for queue, place, waited in heads]
