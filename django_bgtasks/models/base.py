"""Holds the base classes and helpers that all of the queue's models share."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypedDict, TypeVar

from django.db import models

from django_bgtasks.db import fields
from django_bgtasks.db.alias import queue_alias

if TYPE_CHECKING:
    # Type checkers infer `datetime | None` from `null=True` only for Django's own field classes.
    InstantField = models.DateTimeField
else:
    InstantField = fields.InstantField

M = TypeVar("M", bound=models.Model)
Method = TypeVar("Method", bound=Callable[..., object])


class _KeyOptions(TypedDict):
    db_constraint: bool
    db_index: bool


# The options of each foreign key to a task. A constraint would put a trigger on every claim.
TO_TASK = _KeyOptions(db_constraint=False, db_index=False)


def action(method: Method) -> Method:
    """Mark a method that changes rows, so that neither templates nor the manager can call it."""
    method.__dict__.update(alters_data=True, queryset_only=True)
    return method


class RowQuerySet(models.QuerySet[M]):
    """Queries the queue's database, unless `using()` names another."""

    _db: str | None

    @property
    def db(self) -> str:
        return self._db or queue_alias()


class Row(models.Model):
    """A row lives on the queue's database, wherever the routers send the project's own models."""

    objects: ClassVar[models.Manager[Self]] = RowQuerySet.as_manager()

    class Meta:
        abstract = True
        base_manager_name = "objects"

    def save(self, *, using: str | None = None, **kwargs: Any) -> None:
        super().save(using=using or queue_alias(), **kwargs)

    def delete(
        self, using: object = None, keep_parents: bool = False
    ) -> tuple[int, dict[str, int]]:
        return super().delete(using or queue_alias(), keep_parents)


class TrackedRow(Row):
    """Tracks which fields were changed, so that saving them undoes nothing that a worker wrote."""

    # The value of each field when it was last loaded or saved.
    _loaded: Mapping[str, object] = {}

    class Meta(Row.Meta):
        abstract = True

    @classmethod
    def from_db(
        cls, db: str | None, field_names: Collection[str], values: Collection[object], **kwargs: Any
    ) -> Self:
        row = super().from_db(db, field_names, values, **kwargs)
        row._remember(field_names)
        return row

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        from_queryset: "models.QuerySet[Self] | None" = None,
    ) -> None:
        fields = None if fields is None else list(fields)
        super().refresh_from_db(using, fields, from_queryset)
        self.mark_saved(fields)

    def mark_saved(self, fields: Collection[str] | None = None) -> None:
        """Note that `fields`, or all fields, now match the database."""
        self._remember(
            field.attname
            for field in self._meta.concrete_fields
            if field.attname in self.__dict__
            and (fields is None or field.name in fields or field.attname in fields)
        )

    def changes(self) -> dict[str, object]:
        """Return the fields that have a new value since they were loaded or saved."""
        current, loaded = self.__dict__, self._loaded
        return {
            name: current[name]
            for name in (field.attname for field in self._meta.concrete_fields)
            if name in current and (name not in loaded or loaded[name] != current[name])
        }

    def _remember(self, names: Iterable[str]) -> None:
        loaded = dict(self._loaded)
        for name in names:
            value = self.__dict__[name]
            # A dict is copied, so that a change made in place is noticed.
            loaded[name] = value.copy() if isinstance(value, dict) else value
        self._loaded = loaded
