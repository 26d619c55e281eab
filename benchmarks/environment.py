"""The virtual environment in which every contender runs, this queue included."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

HERE = Path(__file__).parent
ROOT = HERE.parent
FOLDER = ROOT / ".venv-peers"
PYTHON = FOLDER / "bin" / "python"

DESCRIBE = """
import importlib.metadata as metadata, json, platform, sqlite3
found = {each.name.lower(): each.version for each in metadata.distributions()}
print(json.dumps({**found, "python": platform.python_version(), "sqlite": sqlite3.sqlite_version}))
"""


def build(python: str | None, mariadb: bool) -> dict[str, str]:
    """Bring the environment up to date. Return the versions in it, by lower-case name."""
    if python or not PYTHON.exists():
        if not python and sys.version_info < (3, 12):
            sys.exit("The contenders need Python 3.12 or newer. Name one: --python python3.12")
        subprocess.run([python or sys.executable, "-m", "venv", "--clear", FOLDER], check=True)
    install("requirements.txt")
    if mariadb:
        install("requirements-mariadb.txt")
    return json.loads(subprocess.check_output([PYTHON, "-c", DESCRIBE]))


def install(name: str) -> None:
    wanted, installed = HERE / name, FOLDER / name
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing {name} into {FOLDER.name}", file=sys.stderr)
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{os.cpu_count()} cores ({next(names, platform.machine())}), {memory:.0f} GiB,"
        f" {platform.system()}"
    )
