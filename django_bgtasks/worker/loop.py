"""The one loop that every role runs in: step, sleep, and survive errors."""

import logging
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import wait
from time import monotonic
from typing import Any

from django_bgtasks.scheduling.backoff import IdleSleep

logger = logging.getLogger(__name__)


class Sleeper:
    """Ends a sleep early. Unlike `threading.Event` it is safe to ring from a signal handler."""

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def wake(self) -> None:
        if self._silence.locked():
            with suppress(RuntimeError):  # Another thread rang in between.
                self._silence.release()

    def wait(self, seconds: float) -> bool:
        return self._silence.acquire(timeout=min(max(seconds, 0), 3600))


class SocketSleeper:
    """A bell for a thread that also waits on sockets or pipes."""

    def __init__(self) -> None:
        self._ear, self._button = socket.socketpair()
        self._button.setblocking(False)

    def wake(self) -> None:
        with suppress(OSError):
            self._button.send(b"!")

    def wait(self, seconds: float | None, *links: Any) -> None:
        """Sleep until it rings, or one of `links` has something to read."""
        if self._ear in wait([self._ear, *links], seconds):
            self._ear.recv(4096)

    def close(self) -> None:
        self._ear.close()
        self._button.close()


class LogThrottle:
    """Keeps trouble that lasts from filling the log: each topic gets a line a minute."""

    def __init__(self) -> None:
        self._told_at: dict[object, float] = {}

    def allows(self, topic: object) -> bool:
        if topic in self._told_at and monotonic() - self._told_at[topic] < 60:
            return False
        self._told_at[topic] = monotonic()
        return True

    def forget(self, topic: object) -> None:
        self._told_at.pop(topic, None)


log_throttle = LogThrottle()


class Loop:
    """Calls `step()` on a thread of its own until it is stopped."""

    def __init__(self) -> None:
        self.role = type(self).__name__.lower()
        self.is_stopped = False
        self._sleeper = Sleeper()
        self._error_sleep = IdleSleep(0.05, 1)
        self._thread = threading.Thread(target=self.run, name=f"bgtasks-{self.role}", daemon=True)

    def step(self) -> float:
        """Do one bounded pass, without sleeping. Return the seconds to wait before the next."""
        raise NotImplementedError

    def start(self) -> None:
        self._thread.start()

    def run(self) -> None:
        while not self.is_stopped:
            try:
                seconds = self.step()
                self._error_sleep.reset()
            except Exception as error:
                self.on_error(error)
                seconds = self._error_sleep.next()
            if seconds > 0 and not self.is_stopped:
                self.sleep(seconds)

    def sleep(self, seconds: float) -> None:
        self._sleeper.wait(seconds)

    def wake(self) -> None:
        self._sleeper.wake()

    def stop(self) -> None:
        self.is_stopped = True
        self.wake()

    def join(self, timeout: float | None = None) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def on_error(self, error: Exception) -> None:
        if log_throttle.allows((self.role, type(error))):
            logger.error("The %s failed, and will try again.", self.role, exc_info=error)


def stop_all(*loops: Loop) -> None:
    """Stop `loops`. One that is stuck on a dead connection is not worth a long wait."""
    for loop in loops:
        loop.stop()
    deadline = monotonic() + 1
    for loop in loops:
        loop.join(max(0, deadline - monotonic()))
