"""Wait for a condition, never for a fixed time."""

import inspect
import time

# Only a failing test waits this long, so it can be generous to a loaded machine.
DEADLINE = 60


def wait_until(condition, timeout=DEADLINE, *, interval=0.04):
    """Return the first true value of `condition()`, or fail after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            caller = inspect.stack()[1]
            raise AssertionError(f"Still {value!r} after {timeout} s in {caller.function}().")
        time.sleep(interval)
    return value
