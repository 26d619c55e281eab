"""What all of the queue's models share."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, Self, TypeVar

from django.db import models

from django_bgtasks.db.alias import queue_alias

M = TypeVar("M", bound=models.Model)
F = TypeVar("F", bound=Callable[..., Any])

# Options of each foreign key to a task. A constraint would put a trigger on every claim.
TO_TASK: dict[str, Any] = {"db_constraint": False, "db_index": False}


def action(method: F) -> F:
    """Keep a method out of templates, which call what they name, and off the manager."""
    method.__dict__.update(alters_data=True, queryset_only=True)
    return method


class RowQuerySet(models.QuerySet[M]):
    @property
    def db(self) -> str:
        return self._db or queue_alias()  # type: ignore[attr-defined]


class Row(models.Model):
    """A row on the queue's database, wherever the routers send the project's reads."""

    objects: ClassVar[Any] = RowQuerySet.as_manager()

    class Meta:
        abstract = True
        base_manager_name = "objects"

    def save(self, **kwargs: Any) -> None:
        super().save(**{**kwargs, "using": kwargs.get("using") or queue_alias()})

    def delete(self, using: Any = None, keep_parents: bool = False) -> Any:
        return super().delete(using or queue_alias(), keep_parents)


class SharedRow(Row):
    """A row that workers write too. It knows what was changed here, so only that is saved."""

    _loaded: dict[str, Any]

    class Meta(Row.Meta):
        abstract = True

    @classmethod
    def from_db(
        cls, db: str | None, field_names: Collection[str], values: Collection[Any], **kwargs: Any
    ) -> Self:
        row = super().from_db(db, field_names, values, **kwargs)
        row._loaded = dict(zip(field_names, values, strict=True))
        return row

    def refresh_from_db(  # type: ignore[override]
        self, using: str | None = None, fields: Iterable[str] | None = None, **kwargs: Any
    ) -> None:
        fields = None if fields is None else list(fields)
        super().refresh_from_db(using, fields, **kwargs)
        self.mark_saved(fields)

    def mark_saved(self, fields: Collection[str] | None = None) -> None:
        self._loaded = getattr(self, "_loaded", {}) | {
            field.attname: self.__dict__[field.attname]
            for field in self._meta.concrete_fields
            if field.attname in self.__dict__
            and (fields is None or field.name in fields or field.attname in fields)
        }

    def changes(self) -> dict[str, Any]:
        """Return the fields assigned a new value since they were loaded or saved."""
        loaded = getattr(self, "_loaded", {})
        return {
            name: self.__dict__[name]
            for name in (field.attname for field in self._meta.concrete_fields)
            if name in self.__dict__ and (name not in loaded or loaded[name] != self.__dict__[name])
        }
