"""Writes the `--pidfile`, which also stops a second supervisor from starting with that file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.core.files import locks


@contextmanager
def pidfile(path: str) -> Iterator[None]:
    """Hold a locked file with this process's id in it, and remove it afterwards."""
    # The lock shows whether the file is in use, since a killed process leaves its id behind.
    with open(path, "a+", encoding="ascii", errors="replace") as file:
        is_ours = locks.lock(file, locks.LOCK_EX | locks.LOCK_NB)
        file.seek(0)
        content = file.read(100).strip()
        if not is_ours:
            raise FileExistsError(f"{path} belongs to process {content}, which is still running.")
        if content and not content.isdecimal():
            raise FileExistsError(f"{path} is not a pid file, so it is left as it is.")
        file.truncate(0)
        file.write(f"{os.getpid()}\n")
        file.flush()
        try:
            yield
        finally:
            with suppress(OSError):
                Path(path).unlink()
