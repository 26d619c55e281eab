"""The manual is true: its examples run, its links lead somewhere, and its reference is whole."""

import argparse
import inspect
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import partial
from urllib.request import urlopen

import django
import pytest
from django.core.management import BaseCommand, load_command_class
from django.dispatch import Signal

import django_bgtasks
from django_bgtasks import Worker, conf, options, registry, signals, testing
from django_bgtasks.api import urls as api_urls
from django_bgtasks.context.running import TaskContext
from django_bgtasks.middleware import Middleware
from django_bgtasks.presentation import filters
from django_bgtasks.scheduling import timetable
from django_bgtasks.status import ScheduleStatus, Status
from django_bgtasks.worker.pollers import PollerOptions
from tests import manual
from tests.processes import PYTHONPATH, ROOT, Process
from tests.servers import free_port
from tests.waiting import DEADLINE

pytestmark = pytest.mark.once

ENVIRONMENT = {"PYTHONPATH": PYTHONPATH, "DJANGO_SETTINGS_MODULE": "mysite.settings"}
PROGRAMS = {"python": [sys.executable], "django-admin": [sys.executable, "-m", "django"]}
TUTORIAL = dict(section.split("\n", 1) for section in manual.read("tutorial").split("\n## ")[1:])
# These have tests of their own.
NOT_RUN_BY_PAGE = {"tutorial", "embedding", "contributing"}
PAGES_WITH_EXAMPLES = [
    page.stem.lower()
    for page in manual.PAGES
    if manual.blocks(page.read_text(), "python") and page.stem not in NOT_RUN_BY_PAGE
]


def words_of(line):
    program, *arguments = shlex.split(line)
    return [*PROGRAMS[program], *arguments]


def run(line, project, environment=ENVIRONMENT):
    result = subprocess.run(
        words_of(line),
        env={"PATH": os.environ["PATH"], **environment},
        cwd=project,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def follow(section, project):
    """Write the files and run the commands of a tutorial's section, and return their output."""
    output = ""
    for language, code in manual.BLOCK.findall(TUTORIAL[section]):
        if language == "python":
            path = project / code.splitlines()[0].removeprefix("# ")
            with path.open("a" if path.parent.name == "mysite" else "w") as file:
                file.write(code)
        else:
            for line in code.splitlines():
                if not line.startswith("pip "):
                    output += run(line, project, {"PYTHONPATH": PYTHONPATH})
    return output


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tutorial")
    follow("Set up a project", directory)
    return directory


@pytest.fixture
def project(new_project, tmp_path):
    return shutil.copytree(new_project, tmp_path / "project")


def test_the_tutorial_works_as_written(project, tmp_path):
    port = free_port()

    def open_first_link(section):
        address = re.search(r"<(http://.+?)>", TUTORIAL[section])[1]
        urlopen(address.replace(":8000", f":{port}"), timeout=DEADLINE).close()

    def start(line, log):
        process = Process(words_of(line), tmp_path / log, env=ENVIRONMENT, cwd=project)
        return processes.enter_context(process)

    follow("Write a task", project)
    [commands] = manual.blocks(TUTORIAL["Run it"], "console")
    serve, work = commands.splitlines()
    with ExitStack() as processes:
        site, worker = start(f"{serve} {port} --noreload", "site.log"), start(work, "worker.log")
        site.wait_for_log("Quit the server")
        open_first_link("Run it")
        worker.wait_for_log(r"(?s)Subject: Order 7.*succeeded")
        open_first_link("Repair a failure")
        worker.wait_for_log("ada is not an email address")
        assert worker.stop() == 0

    assert "shop.tasks.send_receipt" in follow("Repair a failure", project)
    assert "Ran 1 test" in follow("Test it", project)


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES)
def test_the_examples_do_what_their_page_says(page, project):
    if page == "django-tasks" and django.VERSION < (6, 1):
        pytest.skip("These examples need Django 6.1.")

    run(f"python -m tests.manual_examples {page}", project)


def test_the_test_that_contributors_are_shown_passes(start_worker, ledger, tmp_path, monkeypatch):
    [example] = manual.blocks(manual.read("contributing"), "python")
    imports = "import os, signal\nfrom django_bgtasks import *\nfrom tests.ledger import *\n"
    (module := tmp_path / "shown.py").write_text(imports + example)
    monkeypatch.setattr(registry, "by_name", dict(registry.by_name))
    names = runpy.run_path(module, run_name=module.stem)
    [test] = [function for name, function in names.items() if name.startswith("test_")]

    test(partial(start_worker, "--pythonpath", tmp_path, bgtasks={"IMPORTS": ["shown"]}), ledger)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {file}#{anchor}"
        for page in manual.PAGES
        for file, anchor in manual.links(page.read_text())
        if not (target := page.parent / file if file else page).exists()
        or (anchor and anchor not in manual.anchors(target.read_text()))
    ]

    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / file for file, _ in manual.links(manual.read("readme"))}

    assert set(ROOT.glob("docs/*.md")) - linked == set()


def parser_of(command):
    return load_command_class("django_bgtasks", command).create_parser("manage.py", command)


def flags_and_subcommands(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from [name, *flags_and_subcommands(subparser)]


def own_flags(command):
    djangos = flags_and_subcommands(BaseCommand().create_parser("manage.py", command))
    return set(flags_and_subcommands(parser_of(command))) - set(djangos)


def option_flags():
    """Each option of `using()` is a flag and an API field. Only the page on tasks lists them."""
    return {f"--{name.replace('_', '-')}" for name in options.USING}


def extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["optional-dependencies"]


def parameters(function):
    return inspect.signature(function).parameters


def public(thing):
    return [name for name in vars(thing) if not name.startswith("_")]


def signal_names():
    return [name for name, value in vars(signals).items() if isinstance(value, Signal)]


REFERENCE = {
    "readme": extras,
    "settings": lambda: conf.KEYS,
    "tasks": lambda: [*options.DECORATOR, *options.USING, *Status.values],
    "long-tasks": lambda: public(TaskContext),
    "schedules": lambda: [*timetable.RULES, *ScheduleStatus.values],
    "pollers": lambda: PollerOptions.__annotations__,
    "embedding": lambda: parameters(Worker),
    "testing": lambda: [*testing.__all__, *parameters(testing.run_tasks)],
    "middleware": lambda: public(Middleware),
    "monitoring": signal_names,
    "worker": lambda: own_flags("run_bgtasks"),
    "command-line": lambda: own_flags("bgtasks") - option_flags(),
    "rest-api": lambda: [*filters.FILTERS, *timetable.RULES],
}


@pytest.mark.parametrize("page", REFERENCE)
def test_the_reference_names_all_that_the_code_takes(page):
    names = set(REFERENCE[page]())

    assert names
    assert names - manual.words_in_code(manual.read(page)) == set()


def test_the_manual_shows_every_public_name():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in manual.PAGES)))

    assert set(django_bgtasks.__all__) - words == set()


@pytest.mark.parametrize(
    ("page", "command"), [("worker", "run_bgtasks"), ("command-line", "bgtasks")]
)
def test_the_reference_names_no_flag_that_the_command_lacks(page, command):
    flags = {word for word in manual.words_in_code(manual.read(page)) if word.startswith("--")}

    assert flags - set(flags_and_subcommands(parser_of(command))) == set()


def test_the_reference_lists_just_the_endpoints_that_exist():
    table = manual.read("rest-api").partition("## Endpoints")[2].partition("\n## ")[0]
    listed = {
        (method, path)
        for cell in re.findall(r"^\| (`.+?) \|", table, re.MULTILINE)
        for path in re.findall(r" ([\w/{}]+)`", cell)
        for method in re.findall(r"[A-Z]+", cell)
    }
    served = {
        (method, re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", str(url.pattern)))
        for url in api_urls.urlpatterns
        if url.name not in (None, "docs-file")
        for method in ("GET", "POST", "PUT", "PATCH", "DELETE")
        if method.lower() in url.callback.actions
    }

    assert listed == served


def test_the_reference_lists_the_system_checks_that_exist():
    check_id = re.compile(r"bgtasks\.[EW]\d{3}")
    source = "".join(path.read_text() for path in ROOT.glob("django_bgtasks/**/*.py"))

    assert set(check_id.findall(manual.read("settings"))) == set(check_id.findall(source))
