"""Finds where a task is stuck, from a `faulthandler` dump. Making one needs no GIL."""

import faulthandler
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from traceback import FrameSummary, format_list

from django_bgtasks.store.attempt import storable

_THREAD = re.compile(r"hread (0x[0-9a-f]+) .*\n((?:  .*\n)+)")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_ENGINE = Path(__file__).parent.parts[-3:]
# The functions by which the engine calls an async task, and that task's sync calls.
_ASYNC_ENTRIES = {("runner", "_acall"), ("sync_calls", "call"), ("sync_calls", "_call")}
# A longer message could reach the supervisor in two parts, and it never waits for the second.
_LONGEST = 8_000


def dump() -> str:
    """Return the stacks of this process's threads, or nothing if no file can be written."""
    with suppress(OSError), tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read()
    return ""


def task_frames(stacks: str, thread_id: int) -> list[FrameSummary]:
    """Return the frames of the task on a thread, outermost first. Thread 0 means an async task."""
    for ident, stack in _THREAD.findall(stacks):
        frames: list[FrameSummary] = []
        is_async = False
        for file, line, function in _FRAME.findall(stack):
            if frames and Path(file).parent.parts[-3:] == _ENGINE:
                is_async = (Path(file).stem, function) in _ASYNC_ENTRIES
                break
            frames.insert(0, FrameSummary(file, int(line), function, lookup_line=False))
        if int(ident, 16) == thread_id or (is_async and not thread_id):
            return frames
    return []


def as_traceback(frames: list[FrameSummary]) -> str:
    lines = ["Traceback (most recent call last):\n", *format_list(frames)] if frames else []
    return storable("".join(lines), _LONGEST)
