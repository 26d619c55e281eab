"""Opens what a child shares with its supervisor, in a form that another process can inherit."""

import ctypes
import mmap
import os
import sys
import tempfile
from multiprocessing import connection
from typing import NamedTuple

from django_bgtasks.worker.engine.shared_state import SharedState

if sys.platform == "win32":
    import msvcrt


class Handles(NamedTuple):
    """Holds a child's file descriptors, or on Windows its handles."""

    pipe: int
    # A file that holds the `SharedState`.
    memory: int
    # A socket that carries nothing. When either process ends, the other's end closes.
    lifeline: int


def new_memory() -> int:
    """Return the descriptor of an empty file that has no name."""
    if sys.platform == "linux":
        return os.memfd_create("bgtasks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def share(state: SharedState, memory: int) -> None:
    """Keep the arrays of `state` in the file `memory`, where both processes see them."""
    arrays = {name: each for name, each in vars(state).items() if isinstance(each, ctypes.Array)}
    size = sum(map(_aligned_size, arrays.values()))
    if not os.fstat(memory).st_size:
        os.ftruncate(memory, size)
    mapped, offset = mmap.mmap(memory, size), 0
    for name, array in arrays.items():
        setattr(state, name, type(array).from_buffer(mapped, offset))
        offset += _aligned_size(array)


def _aligned_size(array: "ctypes.Array[ctypes.c_int64]") -> int:
    return (ctypes.sizeof(array) + 7) // 8 * 8


def to_pass(pipe: int, memory: int, lifeline: int) -> Handles:
    if sys.platform == "win32":
        memory = msvcrt.get_osfhandle(memory)
    return Handles(pipe, memory, lifeline)


def open_inherited(handles: Handles) -> tuple[connection.Connection, int]:
    """Return a child's pipe and the descriptor of its memory. Its programs inherit neither."""
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, False)
        memory = msvcrt.open_osfhandle(handles.memory, os.O_RDWR)
        return connection.PipeConnection(handles.pipe), memory
    for descriptor in handles:
        os.set_inheritable(descriptor, False)
    return connection.Connection(handles.pipe), handles.memory
