"""Tells when a test has moved the clock with time-machine or freezegun.

The libraries are asked, as a clock that merely differs from the database's may be a wrong one.
"""

import datetime
import sys
import time
from functools import partial

# freezegun stops `time.monotonic`, and replaces it in each module that has imported it by name.
real_monotonic = partial(time.monotonic)


def moved_time() -> datetime.datetime | None:
    """Return the time that a test has set, in UTC, or None if the clock is the real one."""
    machine = sys.modules.get("time_machine")
    is_moved = datetime.datetime.__module__ == "freezegun.api" or (
        machine is not None and machine.escape_hatch.is_travelling()
    )
    return datetime.datetime.now(datetime.UTC) if is_moved else None
