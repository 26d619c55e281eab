"""Provides the loop that every role runs in: take a step, sleep, and carry on after an error."""

import logging
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.scheduling.backoff import IdleSleep

logger = logging.getLogger(__name__)


class Sleeper:
    """A sleep that can be ended early. Unlike an `Event`, it is safe in a signal handler."""

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wake(self) -> None:
        if self._asleep.locked():
            with suppress(RuntimeError):  # Another thread released it first.
                self._asleep.release()

    def wait(self, seconds: float) -> bool:
        return self._asleep.acquire(timeout=min(max(seconds, 0), 3600))


class SocketSleeper:
    """A `Sleeper` for a thread that also waits on sockets or pipes."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def wake(self) -> None:
        with suppress(OSError):
            self._writer.send(b"!")

    def wait(self, seconds: float | None, *sources: Connection | socket.socket | int) -> None:
        """Sleep until `wake()` is called, or one of `sources` has something to read."""
        if self._reader in wait([self._reader, *sources], seconds):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class LogThrottle:
    """Allows one log line a minute for each topic, so that a lasting fault cannot fill the log."""

    def __init__(self) -> None:
        self._logged_at: dict[object, float] = {}

    def allows(self, topic: object) -> bool:
        if topic in self._logged_at and real_monotonic() - self._logged_at[topic] < 60:
            return False
        self._logged_at[topic] = real_monotonic()
        return True

    def forget(self, topic: object) -> None:
        self._logged_at.pop(topic, None)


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
    """Stop `loops`. Wait a second at most, as one may be stuck on a dead connection."""
    for loop in loops:
        loop.stop()
    deadline = real_monotonic() + 1
    for loop in loops:
        loop.join(max(0, deadline - real_monotonic()))
