"""Adds each marked task to the OpenAPI document, with its arguments and an example."""

import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import PurePath
from typing import Any, get_origin

import msgspec
from django.db.models import Model

from django_bgtasks.api.fields import marked_tasks
from django_bgtasks.presentation import arguments
from django_bgtasks.task.definition import Definition

Schema = dict[str, Any]

REF_TEMPLATE = "#/components/schemas/{name}"
# Each body that names a task, and the field that does so.
_NAME_FIELDS = {"NewTask": "name", "NewSchedule": "task_name"}
_SAMPLES = {
    "boolean": True,
    "null": None,
    "decimal": "9.99",
    "date": "2030-01-31",
    "date-time": "2030-01-31T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT5M",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def ref(name: str) -> Schema:
    return {"$ref": REF_TEMPLATE.format(name=name)}


def add_to(document: Schema) -> None:
    """Turn `NewTask` and `NewSchedule` into a choice of one schema for each marked task."""
    schemas = document["components"]["schemas"]
    general = {body: schemas[body] for body in _NAME_FIELDS}
    examples: dict[str, Schema] = {body: {} for body in _NAME_FIELDS}
    examples["ScheduleChange"] = {"disable": {"status": "off"}, "reschedule": {"every": "5m"}}
    keys: dict[str, str] = {}
    for name, definition in marked_tasks().items():
        key = re.sub(r"\W", "_", name, flags=re.ASCII)
        # Client generators drop case and punctuation, and the names must still differ.
        while (folded := key.replace("_", "").lower()) in keys or not folded:
            key += "2"
        keys[folded] = key
        call, sample = _call(definition, f"Argument.{key}", schemas)
        chosen = {"type": "string", "enum": [name, *definition.declared.get("aliases", ())]}
        for body, field in _NAME_FIELDS.items():
            schemas[f"{body}.{key}"] = general[body] | {
                "description": inspect.getdoc(definition.function) or name,
                "properties": general[body]["properties"] | {field: chosen} | call,
            }
            schemas[body] = {"oneOf": [ref(f"{body}.{each}") for each in keys.values()]}
            examples[body][name] = {field: name, **sample}
        schemas[f"NewTask.{key}"]["additionalProperties"] = False
        examples["NewSchedule"][name] |= {"name": f"Nightly {name[-100:]}", "cron": "0 3 * * *"}
    for methods in document["paths"].values():
        for body in (each["requestBody"] for each in methods.values() if "requestBody" in each):
            content, body["required"] = body["content"]["application/json"], True
            if samples := examples.get(content["schema"]["$ref"].rpartition("/")[2]):
                content["examples"] = {name: {"value": samples[name]} for name in samples}
    _give_arrays_items(schemas)


def _call(definition: Definition, key: str, schemas: dict[str, Schema]) -> tuple[Schema, Schema]:
    """Return the schemas of `args` and `kwargs`, and a sample of the required arguments."""
    args: Schema = {"type": "array"}
    kwargs: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    sample: Schema = {}
    for name, parameter in arguments.parameters(definition).items():
        declared, schema = parameter.declared, _parameter(parameter, f"{key}.{name}", schemas)
        if declared.kind is declared.VAR_POSITIONAL:
            args["items"] = schema
        elif declared.kind is declared.VAR_KEYWORD:
            kwargs["additionalProperties"] = schema
        else:
            if declared.default is declared.empty:
                schema["description"] = f"Required. {schema.get('description', '')}".strip()
                if declared.kind is declared.POSITIONAL_ONLY:
                    sample.setdefault("args", []).append(_sample(schema, schemas))
                else:
                    sample.setdefault("kwargs", {})[name] = _sample(schema, schemas)
            if declared.kind is not declared.KEYWORD_ONLY:
                about = f"`{name}`. {schema.get('description', '')}".strip()
                args.setdefault("prefixItems", []).append(schema | {"description": about})
            if declared.kind is not declared.POSITIONAL_ONLY:
                kwargs["properties"][name] = schema
    if "items" not in args:
        args["maxItems"] = len(args.get("prefixItems", ()))
    return {"args": args, "kwargs": kwargs}, sample


def _parameter(parameter: arguments.Parameter, key: str, schemas: dict[str, Schema]) -> Schema:
    """Return a parameter's schema. The named types in it go into `schemas`, under `key`."""
    choices = []
    with suppress(ValueError):
        for kind in parameter.kinds:
            with suppress(NameError, NotImplementedError, TypeError):
                [schema], named = msgspec.json.schema_components(
                    [kind],
                    schema_hook=_custom_type,
                    ref_template=REF_TEMPLATE.format(name=key + ".{name}"),
                )
                # Client generators name classes by title, and two tasks may take the same type.
                for name, each in named.items():
                    schemas[f"{key}.{name}"] = each | {"title": f"{key}.{name}"}
                choices.append(schema | ({"format": "date-time"} if kind is datetime else {}))
    if not choices:
        return {"not": {}, "description": "Its annotation cannot be made from JSON."}
    return choices[0] if len(choices) == 1 else {"anyOf": choices}


def _custom_type(kind: type) -> Schema:
    if (get_origin(kind) or kind) is Iterable:
        return {"type": "array"}
    if kind is object:
        return {"description": "Any JSON."}
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return {"type": "string"}
    if isinstance(kind, type) and issubclass(kind, Model):
        return {"type": ["integer", "string"], "description": f"The key of a {kind.__name__}."}
    raise NotImplementedError


def _sample(schema: Schema, schemas: dict[str, Schema], depth: int = 0) -> object:
    """Return a value that fits `schema`."""
    schema = schema.get("anyOf", [schema])[0]
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    bounds = [schema[bound] for bound in ("minimum", "maximum") if bound in schema]
    if values := schema.get("examples") or schema.get("enum") or bounds:
        return values[0]
    kind = schema.get("format") or schema.get("type", "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if depth > 10:  # The type contains itself.
        return None
    if kind == "object":
        required = {name: schema["properties"][name] for name in schema.get("required", ())}
        return {name: _sample(each, schemas, depth + 1) for name, each in required.items()}
    if kind == "array":
        items = schema.get("prefixItems") or [schema.get("items", {})] * schema.get("minItems", 0)
        return [_sample(each, schemas, depth + 1) for each in items]
    if kind in ("integer", "number"):
        high = schema.get("exclusiveMaximum")
        low = schema.get("exclusiveMinimum", 0 if high is None else high - 2)
        middle = low + 1 if high is None else (low + high) / 2
        return int(middle) if kind == "integer" else middle
    text = "text".ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
    return _SAMPLES.get(kind, text)


def _give_arrays_items(node: object) -> None:
    """Client generators refuse an array whose `items` is missing, or is `false` as in a tuple."""
    if isinstance(node, dict):
        kinds = node.get("type")
        if kinds == "array" or (isinstance(kinds, list) and "array" in kinds):
            node["items"] = node.get("items") or {}
        node = list(node.values())
    if isinstance(node, list):
        for member in node:
            _give_arrays_items(member)
