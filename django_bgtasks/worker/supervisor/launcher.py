"""Starts the supervisor's child processes."""

import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from django_bgtasks.worker.supervisor import child, messages

# A fresh interpreter on every platform: no connection, pool or lock is ever inherited.
_spawn = multiprocessing.get_context("spawn")


def start(spec: messages.ChildSpec) -> tuple[BaseProcess, Connection]:
    """Start a child. Return it, and the supervisor's end of the pipe to it."""
    ours, theirs = _spawn.Pipe()
    process = _spawn.Process(target=child.main, args=(spec, theirs), name="bgtasks")
    process.start()
    theirs.close()
    return process, ours
