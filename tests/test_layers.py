"""Imports point down the layers, never up and never in a circle, inside functions too."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.once

PACKAGE = "django_bgtasks"

# Top first. Each module or subpackage may import from its own layer and from those below.
LAYERS = {
    "ways in": """
        admin api management backend celery testing
        urls progress templatetags apps checks otel prometheus
    """,
    "shared by the ways in": "presentation",
    "public names": "__init__",
    "processes": "worker",
    "task authors": "task context",
    "tracers": "tracing",
    "status changes": "store",
    "rows": "models migrations",
    "databases": "db",
    "no database, no threads": """
        codec conf exceptions middleware options registry scheduling signals status validators
    """,
}
# The only way back up: a model's method may import the store.
WAY_BACK = ("models", "store")
DEPTH = {part: depth for depth, parts in enumerate(LAYERS.values()) for part in parts.split()}
MODULES = {path.relative_to(ROOT): path.read_text() for path in (ROOT / PACKAGE).rglob("*.py")}
PARTS = {path.with_suffix("").parts[1] for path in MODULES}


def imported_names(node, package, in_function=False):
    """Yield each dotted name that is imported at run time, and whether a function imports it."""
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.Import):
        yield from ((alias.name, in_function) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{module}.{alias.name}", in_function) for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = node.orelse
    for child in children:
        yield from imported_names(child, package, in_function or isinstance(node, ast.FunctionDef))


def upward_imports(module_parts, source):
    own = module_parts[1]
    for name, in_function in imported_names(ast.parse(source), ".".join(module_parts[:-1])):
        top, part, *_ = [*name.split("."), "__init__"]
        if top == PACKAGE and DEPTH[part if part in PARTS else "__init__"] < DEPTH[own]:
            if not (in_function and (own, part) == WAY_BACK):
                yield name


def circle_in(modules):
    """Return the modules of one import circle, or None. `modules` maps paths to sources."""
    names = {
        path: ".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in modules
    }
    known = set(names.values())
    graph = {
        names[path]: {
            # What `from a import b` takes is either the module a.b, or a name in a.
            name if name in known else name.rpartition(".")[0]
            for name, in_function in imported_names(ast.parse(source), ".".join(path.parts[:-1]))
            if not (in_function and (path.parts[1], *name.split(".")[1:2]) == WAY_BACK)
        }
        for path, source in modules.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return set(error.args[1])
    return None


def test_every_module_has_a_layer():
    assert PARTS.difference(DEPTH) == set()


def test_no_import_points_up():
    found = [
        f"{path} imports {name}"
        for path, source in MODULES.items()
        for name in upward_imports(path.with_suffix("").parts, source)
    ]

    assert found == []


@pytest.mark.parametrize(
    ("source", "points_up"),
    [
        ("from django_bgtasks.models import Task", True),
        ("from django_bgtasks import worker", True),
        ("from django_bgtasks import background_task", True),
        ("import django_bgtasks.worker.loop", True),
        ("def later():\n    from ..models import Task", True),
        ("if TYPE_CHECKING:\n    from django_bgtasks.models import Task", False),
        ("from django_bgtasks import codec", False),
        ("from . import clock", False),
    ],
)
def test_the_check_sees_each_way_to_import(source, points_up):
    assert any(upward_imports((PACKAGE, "db", "sql"), source)) == points_up


@pytest.mark.parametrize(
    ("source", "points_up"),
    [
        ("def retry(self):\n    from django_bgtasks.store import actions", False),
        ("from django_bgtasks.store import actions", True),
        ("def retry(self):\n    from django_bgtasks.worker import loop", True),
    ],
)
def test_a_model_reaches_only_the_store_and_only_from_a_method(source, points_up):
    assert any(upward_imports((PACKAGE, "models", "task"), source)) == points_up


def test_the_top_level_stays_small():
    assert len([path for path in MODULES if len(path.parts) == 2]) <= 15


@pytest.mark.parametrize(
    "module", ["exceptions", "middleware", "otel", "prometheus", "signals", "testing", "backend"]
)
def test_public_names_can_be_imported_before_the_apps_are_loaded(module):
    code = f"from {PACKAGE} import *; import {PACKAGE}.{module}; current_task()"

    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_imports_go_in_a_circle():
    assert circle_in(MODULES) is None


@pytest.mark.parametrize(
    ("source", "circle"),
    [
        ("from app.first import name", {"app.first", "app.second"}),
        ("from app import first", {"app.first", "app.second"}),
        ("def later():\n    from . import first", {"app.first", "app.second"}),
        ("from app import name", {"app", "app.first", "app.second"}),
        ("if TYPE_CHECKING:\n    from app import first", None),
        ("import json", None),
    ],
)
def test_the_check_sees_each_way_to_close_a_circle(source, circle):
    modules = {
        Path("app/__init__.py"): "from app.first import name",
        Path("app/first.py"): "import app.second",
        Path("app/second.py"): source,
    }

    assert circle_in(modules) == circle
