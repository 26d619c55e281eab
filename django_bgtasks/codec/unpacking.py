"""Rebuilds the values that packing tagged."""

from typing import Any

import msgspec
from django.apps import apps
from django.core.exceptions import ObjectDoesNotExist, ValidationError
from django.db import Error as DatabaseError
from django.db import connections, router

from django_bgtasks.codec import classes
from django_bgtasks.codec.tags import BUILT_IN, COLLECTIONS, PAYLOAD, TAG, InertHtml, Placeholder
from django_bgtasks.exceptions import Undecodable

_BUILT_IN_BY_TAG = {conversion.tag: conversion for conversion in BUILT_IN.values()}


def unpack(node: Any, fetch: bool) -> Any:
    kind = type(node)
    if kind is list:
        return [unpack(member, fetch) for member in node]
    if kind is not dict:
        return node
    if TAG not in node:
        return {key: unpack(member, fetch) for key, member in node.items()}

    tag, payload = node[TAG], unpack(node[PAYLOAD], fetch)
    if tag == "dict":
        return dict(payload)
    if tag in COLLECTIONS:
        return COLLECTIONS[tag](payload)
    if tag == "choice":
        return classes.choice(*payload)
    if tag == "html" and not fetch:
        return InertHtml(payload)
    if tag in _BUILT_IN_BY_TAG:
        return _BUILT_IN_BY_TAG[tag].decode(payload)
    if not fetch:
        name, value = payload[:2] if tag == "model" else (tag, payload)
        return Placeholder(name, value, msgspec.json.encode(node).decode())
    return _fetch_instance(*payload) if tag == "model" else _rebuild(tag, payload)


def _fetch_instance(label: str, pk: object, alias: str | None = None) -> object:
    try:
        model = apps.get_model(label)
    except LookupError as error:
        raise Undecodable(f"The model {label} is not installed.") from error
    if alias is not None and alias not in connections:
        raise Undecodable(f"The database {alias!r}, which holds {label}, is not in DATABASES.")
    # A replica may lag behind the commit, and a default manager may hide the row.
    rows = model._base_manager.using(alias or router.db_for_write(model))
    try:
        return rows.get(pk=pk)
    except (ObjectDoesNotExist, ValidationError) as error:
        raise Undecodable(f"The {model._meta.label} with key {pk!r} no longer exists.") from error


def _rebuild(tag: str, payload: object) -> object:
    conversion = classes.conversion_tagged(tag)
    if conversion is None and ":" in tag:
        raise Undecodable(
            f"No task's annotations name the class {tag}. If it was moved or renamed, "
            "put it back until the tasks that hold it have run."
        )
    if conversion is None:
        raise Undecodable(
            f"The type {tag} is not registered in this process. "
            "Call register_type() for it in a module that is always imported, such as tasks.py."
        )
    try:
        return conversion.decode(payload)
    except DatabaseError:
        raise  # An outage says nothing about the stored value.
    except Exception as error:
        raise Undecodable(f"The decoder of {tag} raised {error!r}.") from error
