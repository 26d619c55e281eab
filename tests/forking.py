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
import multiprocessing.util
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
    "multiprocessing.popen_spawn_posix",
    "psutil",
]
PR_SET_CHILD_SUBREAPER = 36


class Template:
    """The asking end of a socket on which a child process runs `serve`."""

    def __init__(self, link):
        self.link = link
        self._asking = threading.Lock()

    def fork(self, arguments, files, env, *, new_session=False):
        """Run `python *arguments`, with `files[n]` as its descriptor `n`. Return its pid."""
        request = json.dumps([arguments, list(files), dict(env), new_session])
        prctl = ctypes.CDLL(None).prctl
        with self._asking:
            # The fork is made an orphan, which this process then adopts.
            prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            socket.send_fds(self.link, [request.encode()], files.values())
            pid = max(int(self.link.recv(16)) for _ in range(2))
            prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        return pid

    def popen(self, command, **options):
        """As `subprocess.Popen`, for `python -m` with all three streams redirected."""
        return Forked(self, command, **options)


class Forked(subprocess.Popen):
    def __init__(self, template, command, **options):
        self.template = template
        super().__init__(command, **options)

    def _execute_child(self, command, *settings):
        env, pipes = settings[5], settings[9:15]
        stdin, _, _, stdout, _, stderr = pipes
        files = dict(enumerate([stdin, stdout, stderr]))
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


def spawn_from(template):
    """Have the template make the processes that `multiprocessing` would start afresh."""
    spawn = multiprocessing.util.spawnv_passfds

    def fork_or_spawn(python, command, files):
        if command[-1] != "--multiprocessing-fork":
            return spawn(python, command, files)
        return template.fork(command[-3:], {file: file for file in files}, os.environ)

    multiprocessing.util.spawnv_passfds = fork_or_spawn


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
        spawn_from(Template(ours))
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        ours.close()
        _c, code, flag = serve(theirs)
        sys.argv = ["-c", flag]
        exec(code, {})


if __name__ == "__main__":
    main(*sys.argv[1:])
