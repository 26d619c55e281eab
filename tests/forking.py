"""Start Python by forking one that has done its imports, in a quarter of the time. Linux only.

Importing Django is most of what a short-lived worker costs. A template has imported it, but has no
settings, connection or thread. Its forks are real processes, and direct children of whoever asked
for them, so signals, exit codes and deaths are those of a process that was started afresh.
"""

import ctypes
import fcntl
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

# What `ps` calls a template.
NAME = "fork-template"
IMPORTS = [
    "django.contrib.admin",
    "django.contrib.auth.hashers",
    "django.contrib.auth.password_validation",
    "django.core.management",
    "django.db.migrations.executor",
    "django_bgtasks.worker.pollers",
    "django_bgtasks.worker.supervisor.child",
    "django_bgtasks.worker.supervisor.launcher",
    "psutil",
]
PR_SET_CHILD_SUBREAPER, PR_GET_CHILD_SUBREAPER = 36, 37


class Template:
    """The asking end of a socket on which a child process runs `serve`."""

    def __init__(self, link):
        self.link = link
        self._asking = threading.Lock()

    def fork(self, arguments, files, env, *, new_session=False):
        """Run `python *arguments`, with `files[n]` as its descriptor `n`. Return its pid."""
        request = json.dumps([arguments, list(files), dict(env), new_session])
        prctl, was_adopting = ctypes.CDLL(None).prctl, ctypes.c_int()
        with self._asking:
            # The fork is made an orphan, which this process then adopts.
            prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(was_adopting), 0, 0, 0)
            prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            socket.send_fds(self.link, [request.encode()], files.values())
            pid = max(int(self.link.recv(16)) for _ in range(2))
            prctl(PR_SET_CHILD_SUBREAPER, was_adopting, 0, 0, 0)
        return pid

    def popen(self, command, **options):
        """As `subprocess.Popen`, for a Python that leads a session of its own."""
        return Forked(self, command, **options)


class Forked(subprocess.Popen):
    def __init__(self, template, command, **options):
        self.template = template
        super().__init__(command, **options)

    def _execute_child(self, command, *settings):
        passed, env, pipes = settings[3], settings[5], settings[9:15]
        stdin, _, _, stdout, _, stderr = pipes
        files = {n: file for n, file in enumerate([stdin, stdout, stderr]) if file != -1}
        files |= {file: file for file in passed}
        self.pid = self.template.fork(command[1:], files, env, new_session=True)
        self._child_created = True
        self._close_pipe_fds(*pipes)


def link_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def rename(name):
    Path("/proc/self/comm").write_text(name)


def serve(link):
    """Fork for each request until the link closes. Returns only in a fork, with its arguments."""
    # Like a process that is not there, it takes no notice of a signal for the whole group.
    handlers = {n: signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)}
    while True:
        try:
            request, files, *_ = socket.recv_fds(link, 2**18, 64)
            if not request:
                os._exit(0)
            if not (parent := os.fork()):
                break
            for file in files:
                os.close(file)
            os.waitpid(parent, 0)
            link.send(b"0")  # The fork has been adopted.
        except ConnectionError:
            os._exit(0)
    if os.fork():
        os._exit(0)

    arguments, numbers, env, new_session = json.loads(request)
    rename("python")
    if new_session:
        os.setsid()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    os.environ.clear()
    os.environ.update(env)
    with link:
        link.send(b"%d" % os.getpid())
    renumber(files, numbers)
    return arguments


def renumber(files, numbers):
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def main(link, *imports):
    for module in (*IMPORTS, *imports):
        importlib.import_module(module)
    gc.freeze()
    _m, module, *arguments = serve(socket.socket(fileno=int(link)))

    # Now a command. Before it loads anything, it leaves a template for children of its own.
    ours, theirs = link_pair()
    rename(NAME)
    if os.fork():
        rename("python")
        theirs.close()
        launcher = sys.modules["django_bgtasks.worker.supervisor.launcher"]
        launcher.Popen = Template(ours).popen
        sys.argv[1:] = arguments
        sys.orig_argv[1:] = ["-m", module, *arguments]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        ours.close()
        arguments = serve(theirs)
        sys.argv = arguments[arguments.index("-P") + 1 :]
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
