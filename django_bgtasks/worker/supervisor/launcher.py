"""Starts the supervisor's children: as forks of the template if there is one, or else afresh."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from subprocess import Popen
from typing import NamedTuple

from django_bgtasks.worker.supervisor import bootstrap, handles, messages
from django_bgtasks.worker.supervisor.entry_point import EntryPoint
from django_bgtasks.worker.supervisor.handles import Handles
from django_bgtasks.worker.supervisor.template import Template

_entry_point: EntryPoint
_template: Template | None = None


class Fork:
    """Gives a child that the template has made as much of `Popen` as the supervisor needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._exit_code: int | None = None

    def poll(self) -> int | None:
        if self._exit_code is None:
            has_ended, status = os.waitpid(self.pid, os.WNOHANG)
            if has_ended:
                self._exit_code = os.waitstatus_to_exitcode(status)
        return self._exit_code

    def terminate(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


class Launched(NamedTuple):
    """Holds a child, however it was started, and the supervisor's ends of its connections."""

    process: Popen[bytes] | Fork
    pipe: Connection
    # It becomes readable when the child ends.
    sentinel: Connection


@contextmanager
def launching(entry_point: EntryPoint) -> Iterator[None]:
    """Let `start()` use this entry point, and end the template afterwards."""
    global _entry_point
    _entry_point = entry_point
    try:
        yield
    finally:
        _drop_template()


def is_loading() -> bool:
    """Return whether a template is on its way, which makes a start quicker if it can wait."""
    return _template is not None and _template.is_loading


def start(spec: messages.ChildSpec) -> Launched:
    global _template
    afresh = partial(_start_afresh, spec)
    if sys.platform != "linux" or spec.config.reload:
        return _connect(spec, afresh)
    if template := _template:
        if template.is_loading or template.is_unsafe:
            return _connect(spec, afresh)
        try:
            return _connect(spec, lambda theirs: Fork(template.fork(theirs)))
        except ChildProcessError:
            _drop_template()
    _template = Template()
    with _template.expected():
        return _connect(spec, partial(afresh, link=_template.their_link.fileno()))


def _drop_template() -> None:
    global _template
    if _template is not None:
        _template.close()
    _template = None


def _connect(
    spec: messages.ChildSpec, create: Callable[[Handles], Popen[bytes] | Fork]
) -> Launched:
    (pipe, their_pipe), (sentinel, lifeline) = Pipe(), Pipe()
    with their_pipe, lifeline, open(handles.new_memory(), "rb") as memory:
        handles.share(spec.shared, memory.fileno())
        process = create(handles.to_pass(their_pipe.fileno(), memory.fileno(), lifeline.fileno()))
        _kill_with_supervisor(lifeline, process.pid)
        # The child waits for this, and makes its own `shared` over the same memory.
        pipe.send(vars(spec) | {"shared": None})
    return Launched(process, pipe, sentinel)


def _start_afresh(
    spec: messages.ChildSpec, theirs: Handles, link: int | None = None
) -> Popen[bytes]:
    given = {
        "handles": theirs,
        "link": link,
        "logging": [spec.config.logfile, spec.verbosity],
        "path": [str(each) for each in sys.path],
        "is_module": _entry_point.is_module,
        "reload": spec.config.reload and not spec.config.burst,
    }
    command = [
        sys.executable,
        *(f"-W{option}" for option in sys.warnoptions),
        *["-O"] * sys.flags.optimize,
        f"-Xutf8={sys.flags.utf8_mode}",
        *("-P", bootstrap.__file__, _entry_point.target, *_entry_point.arguments),
    ]
    env = os.environ | {bootstrap.VARIABLE: json.dumps(given)}
    # A debugger needs the terminal. A task that read any other input might wait for ever.
    stdin = None if os.isatty(0) else subprocess.DEVNULL
    if sys.platform == "win32":
        for handle in theirs:
            os.set_handle_inheritable(handle, True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(theirs)})
        return Popen(command, env=env, stdin=stdin, startupinfo=inherited)
    # It leads a process group, so that the programs that tasks start can be ended with it.
    descriptors = [*theirs] if link is None else [*theirs, link]
    return Popen(command, env=env, stdin=stdin, pass_fds=descriptors, start_new_session=True)


def _kill_with_supervisor(lifeline: Connection, pid: int) -> None:
    """Have the kernel kill the child's group when the supervisor dies. That needs no GIL."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -pid)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
