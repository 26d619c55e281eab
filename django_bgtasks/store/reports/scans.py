"""Describes the task table's indexes as ranges to scan, so that a report can bound its reads."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import F, Lookup, Q, QuerySet
from django.db.models.sql.compiler import SQLCompiler

from django_bgtasks.db import dialect_of, queue_dialect
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.db.sql import distinct_sql, fetch_by_index
from django_bgtasks.models import Task
from django_bgtasks.status import Status

Values = TypeVar("Values")


class _Equals(Lookup):
    """Tests for equality in a way that lets `ORDER BY column, id` use the column's index."""

    def as_sql(
        self, compiler: SQLCompiler, connection: BaseDatabaseWrapper
    ) -> tuple[str, tuple[str | int, ...]]:
        column, _ = self.process_lhs(compiler, connection)
        value, params = self.process_rhs(compiler, connection)
        return dialect_of(connection).ordered_equals_sql(column, value), tuple(params)


@dataclass(frozen=True)
class Scan:
    """Describes a range of one index by its condition and its order. The default is all ids."""

    where: Q = field(default_factory=Q)
    order: tuple[str, ...] = ("id",)

    def rows(self, *, backwards: bool = False) -> QuerySet[Task]:
        order = [f"-{column}" if backwards else column for column in self.order]
        return Task.rows.filter(self.where).order_by(*order)


def with_value(column: str, value: object) -> Scan:
    """Scan an index on `column` and id. For `status`, the value must be in `IN_STATUS_INDEX`."""
    return Scan(Q(_Equals(F(column), value)), (column, "id"))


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


def sql_of(rows: QuerySet[Task, object]) -> tuple[str, tuple[object, ...]]:
    sql, params = rows.query.get_compiler(queue_alias()).as_sql()
    return sql, tuple(params)


def read(rows: QuerySet[Task, Values]) -> list[Values]:
    """Run a `values_list()` by index, whatever the planner's statistics. No value is converted."""
    return fetch_by_index(*sql_of(rows))


class ReadyGroup(NamedTuple):
    """Stands for the ready tasks of one queue and priority, which the index holds in id order."""

    queue_name: str
    claim_order: int
    # For how many seconds its first task has been due.
    waited: float


def ready_groups() -> list[ReadyGroup]:
    """Find each group with a few index probes, however many tasks it has."""
    dialect = queue_dialect()
    rows = "FROM bgtasks_task WHERE status = 'ready'"
    if dialect.has_loose_index_scan:
        groups = f"""WITH ready_group AS (
            SELECT queue_name AS queue, claim_order AS place {rows} GROUP BY queue_name, claim_order
        )"""
    else:
        first = "ORDER BY claim_order, id LIMIT 1"
        groups = f"""WITH RECURSIVE ready_group(queue, place) AS (
            SELECT value, (SELECT claim_order {rows} AND queue_name = value {first})
            FROM ({distinct_sql("queue_name", "status = 'ready'")}) AS queues
            UNION ALL
            SELECT queue, (
                SELECT claim_order {rows} AND queue_name = queue AND claim_order > place {first}
            ) FROM ready_group WHERE place IS NOT NULL
        )"""
    is_in_group = f"queue_name = queue AND {dialect.ordered_equals_sql('claim_order', 'place')}"
    heads = fetch_by_index(f"""{groups}
        SELECT queue, place, (
            SELECT -{dialect.until_sql("run_after")} {rows}
            AND {is_in_group} ORDER BY claim_order, id LIMIT 1
        ) FROM ready_group WHERE place IS NOT NULL""")
    return [ReadyGroup(queue, place, float(waited or 0)) for queue, place, waited in heads]
