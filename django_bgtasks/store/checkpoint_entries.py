"""What a task stores in order to resume. This imports no model, as `current_task` needs it."""

from typing import NamedTuple

# The row of `task.checkpoint()`. Those of steps and loops end in a digest.
MAIN = "checkpoint"


class Entry(NamedTuple):
    """One row to store: the checkpoint, a step's result, or a loop's place or keys."""

    name: str
    value: str
    # Shared by the loops of one name in one part of the task, so that they are read together.
    scope: str = ""


class Setbacks(NamedTuple):
    """What counts against the task's retries and against the crash limit."""

    failures: int = 0
    crashes: int = 0
