"""Forks children from a template: a process that has loaded the project, and runs no task.

The first child leaves the template behind just before it starts its engine, on Linux and only if
a fork is safe. The supervisor adopts each fork, so it learns how the fork ends, and the template's
own death harms no child.
"""

import ctypes
import logging
import os
import socket
import stat
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import sleep

import psutil

from django_bgtasks.worker.supervisor.handles import Handles

logger = logging.getLogger(__name__)

# What `ps` and `top` call it.
NAME = "bgtask-template"
_OWN_NAME = Path("/proc/self/comm")
_UNSAFE = b"unsafe"
_FORK_TIMEOUT = 5.0
_PR_SET_CHILD_SUBREAPER = 36


class Template:
    """Holds the supervisor's end of the link to a template, and asks it for forks."""

    def __init__(self) -> None:
        self._link, self.their_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._process: psutil.Process | None = None
        self.is_loading = True
        self.is_unsafe = False

    @contextmanager
    def expected(self) -> Iterator[None]:
        """Start a child with `their_link` in this block. The template is adopted when it comes."""
        _adopt_orphans(True)
        with self.their_link:
            threading.Thread(target=self._await_load, name="bgtasks-template", daemon=True).start()
            yield

    def fork(self, handles: Handles) -> int:
        """Return the pid of a new child, or raise `ChildProcessError`."""
        _adopt_orphans(True)
        try:
            self._link.settimeout(_FORK_TIMEOUT)
            socket.send_fds(self._link, [b"fork"], handles)
            return int(self._link.recv(16))
        except (OSError, ValueError) as error:
            raise ChildProcessError("The template is dead, or does not answer.") from error
        finally:
            _adopt_orphans(False)

    def close(self) -> None:
        self._link.close()
        if self._process:
            with suppress(psutil.Error):
                self._process.kill()
                self._process.wait(_FORK_TIMEOUT)

    def _await_load(self) -> None:
        # There is no pid if the child has died, or has found a fork unsafe.
        with suppress(OSError, ValueError, psutil.Error):
            answer = self._link.recv(16)
            self.is_unsafe = answer == _UNSAFE
            self._process = psutil.Process(int(answer))
            # An emulator, such as QEMU, may refuse to let a process adopt.
            self.is_unsafe = self._process.ppid() != os.getpid()
        _adopt_orphans(False)
        self.is_loading = False


def _adopt_orphans(adopt: bool) -> None:
    # Not for good, as nothing here would reap the programs that tasks leave behind.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt))


def leave_behind(link_descriptor: int, handles: Handles) -> Handles:
    """Fork the template. Return `handles` here, and later a new child's handles in that child."""
    with socket.socket(fileno=link_descriptor) as link:
        if hazard := _fork_hazard(ours={link_descriptor, *handles}):
            logger.info("Each process will load the project anew, as loading it leaves %s.", hazard)
            link.send(_UNSAFE)
            return handles
        usual_name = _OWN_NAME.read_bytes().rstrip(b"\n")
        if not _fork_for_adoption(link, NAME.encode()):
            return handles
        while True:
            for descriptor in handles:
                os.close(descriptor)
            handles = _next_request(link)
            if _fork_for_adoption(link, usual_name):
                # Python reseeds its own generator after a fork. NumPy does not.
                if numpy_random := sys.modules.get("numpy.random"):
                    numpy_random.seed()
                return handles


def _next_request(link: socket.socket) -> Handles:
    with suppress(OSError):
        if descriptors := socket.recv_fds(link, 16, len(Handles._fields))[1]:
            return Handles(*descriptors)
    # The supervisor is gone.
    os._exit(0)


def _fork_for_adoption(link: socket.socket, name: bytes) -> bool:
    """Fork twice, so that the supervisor becomes the parent. Return whether this is the fork."""
    # Or each fork would write what is buffered again.
    sys.stdout.flush()
    sys.stderr.flush()
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    with suppress(OSError):
        _OWN_NAME.write_bytes(name)
    try:
        if os.fork():
            os._exit(0)
        os.setsid()
        while os.getppid() == middle:
            sleep(0.001)
        link.send(b"%d" % os.getpid())
    except OSError:
        os._exit(1)
    return True


def _fork_hazard(ours: Collection[int]) -> str | None:
    """Name a thing that forks would lack, or would wrongly share, if there is one."""
    # Unlike `threading`, this counts the threads of C libraries too.
    if psutil.Process().num_threads() > 1:
        return "a thread running"
    for path in list(Path("/proc/self/fd").iterdir()):
        descriptor = int(path.name)
        if descriptor > 2 and descriptor not in ours:
            # The listing's own descriptor is closed by now.
            with suppress(FileNotFoundError):
                target = path.readlink()
                if not _can_be_shared(descriptor):
                    return f"{target} open"
    return None


def _can_be_shared(descriptor: int) -> bool:
    """Return whether this is a log, a device or a copy of stderr, and so no connection."""
    import fcntl

    is_log = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
    is_device = stat.S_ISCHR(os.fstat(descriptor).st_mode)
    return bool(is_log or is_device or os.path.sameopenfile(descriptor, 2))
