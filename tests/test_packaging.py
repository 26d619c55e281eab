"""What a user gets from `pip install`: a whole package, which needs none of its extras."""

import importlib.metadata
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.processes import ROOT, STARTUP
from tests.waiting import DEADLINE

PACKAGE = ROOT / "django_bgtasks"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

GREETING_TASK = """
from django_bgtasks import background_task

@background_task
def greet(name):
    return f"Hello, {name}."
"""

VISIT_THE_ADMIN = """
from django.test import Client
client = Client(SERVER_NAME="localhost")
client.force_login(User.objects.create_superuser("operator"))
for page in ("", "task/", "task/1/change/"):
    print(client.get(f"/admin/django_bgtasks/{page}").status_code)
"""


def build(target, source, directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", directory]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    [archive] = directory.iterdir()
    return archive


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that whatever is missing there shows too."""
    unpacked = tmp_path_factory.mktemp("source")
    sdist = build("sdist", ROOT, tmp_path_factory.mktemp("sdist"))
    subprocess.run(["tar", "-xf", sdist, "-C", unpacked], check=True)
    [source] = unpacked.iterdir()
    with zipfile.ZipFile(build("wheel", source, tmp_path_factory.mktemp("wheel"))) as wheel:
        yield wheel


def link_dependencies(requirements, site_packages):
    """Install what is required and nothing else, from the test's environment."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site_packages / top).exists():
                    (site_packages / top).symlink_to(distribution.locate_file(top))
            link_dependencies(distribution.requires or [], site_packages)


@pytest.fixture(scope="module")
def bare_python(wheel, tmp_path_factory):
    """Runs a Python that has the wheel and its required dependencies alone."""
    site_packages = tmp_path_factory.mktemp("site-packages")
    wheel.extractall(site_packages)
    link_dependencies(PROJECT["dependencies"], site_packages)
    environment = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)

    def run(*arguments, cwd=environment, succeeds=True):
        result = subprocess.run(
            [environment / "bin" / "python", *arguments],
            env={"PATH": os.environ["PATH"], "PYTHONPATH": f"{site_packages}{os.pathsep}{STARTUP}"},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout if succeeds else result.stderr

    return run


@pytest.fixture(scope="module")
def manage_new_project(bare_python, tmp_path_factory):
    """Runs manage.py in a fresh `startproject` to which only the app and a task were added."""
    project = tmp_path_factory.mktemp("project")
    bare_python("-m", "django", "startproject", "shop", project)
    with (project / "shop" / "settings.py").open("a") as settings:
        settings.write('\nINSTALLED_APPS += ["django_bgtasks", "shop"]\n')
    (project / "shop" / "tasks.py").write_text(GREETING_TASK)
    return lambda *arguments, **options: bare_python(
        "manage.py", *arguments, cwd=project, **options
    )


@pytest.mark.once
def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel):
    files = {path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    shipped = {ROOT / name for name in wheel.namelist() if ".dist-info/" not in name}

    assert shipped == files
    folders = {path.relative_to(PACKAGE).parts[0] for path in shipped}
    assert folders >= {"templates", "static", "migrations", "py.typed"}
    assert "LICENSE" in {Path(name).name for name in wheel.namelist()}


@pytest.mark.once
def test_a_new_project_runs_a_task_and_shows_it_without_any_extra(manage_new_project):
    def shell(code):
        return manage_new_project("shell", "--verbosity=0", "--command", code).strip()

    manage_new_project("migrate")
    shell("from shop.tasks import greet; greet.enqueue('world')")
    manage_new_project("run_bgtasks", "--burst")

    assert shell("print(Task.objects.get().result)") == "Hello, world."
    assert shell(VISIT_THE_ADMIN).split() == ["200", "200", "200"]


@pytest.mark.once
def test_a_missing_extra_is_named(manage_new_project):
    error = manage_new_project("shell", "-c", "import django_bgtasks.api.urls", succeeds=False)

    assert "django-bgtasks[api]" in error


@pytest.mark.once
def test_the_package_imports_before_django_is_set_up(bare_python):
    modules = bare_python("-c", "import sys, django_bgtasks; print(*sys.modules)").split()

    assert "django_bgtasks.task.decorator" in modules
    assert "django_bgtasks.models" not in modules


def test_the_migrations_match_the_models(manage):
    result = manage("makemigrations", "django_bgtasks", "--check", "--dry-run")

    assert result.returncode == 0, result.stdout + result.stderr
