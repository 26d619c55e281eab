"""Wires together the roles that run tasks in one process.

    dispatcher ──claims──▶ executor ──runs──▶ completer ──records

`HeldTasks` follows each attempt along that way, and `Lifecycle` says when to stop claiming.
Two monitors watch from the side: one for timeouts, and one for the engine as a whole.
"""

from collections.abc import Callable

from django_bgtasks.db import notify
from django_bgtasks.store.attempt import Attempt, Suspect
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.database import DatabaseLoop, Watchdog
from django_bgtasks.worker.engine.completer import Completer
from django_bgtasks.worker.engine.dispatcher import Dispatcher
from django_bgtasks.worker.engine.executor import Executor
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle, Supervision, worker_signals
from django_bgtasks.worker.engine.monitor import EngineMonitor
from django_bgtasks.worker.engine.prefetch import PrefetchWindow
from django_bgtasks.worker.engine.running_sync import RunningSync
from django_bgtasks.worker.engine.schedule_sync import ScheduleSync
from django_bgtasks.worker.engine.shared_state import SharedState
from django_bgtasks.worker.engine.timeouts import TimeoutMonitor
from django_bgtasks.worker.listener import Listener
from django_bgtasks.worker.loop import stop_all


class Engine:
    """Claims, runs and records tasks in one process.

    `on_housekeeping` gets the hints for housekeeping. Given `on_declared`, the engine also stores
    the schedules of its code, and then calls that. Given a `suspect`, it runs only suspects.
    """

    def __init__(
        self,
        config: Config,
        worker_id: int,
        shared: SharedState,
        *,
        on_housekeeping: Callable[[], None],
        on_declared: Callable[[], None] | None,
        supervisor: Supervision | None = None,
        suspect: Suspect | None = None,
    ) -> None:
        self._on_housekeeping = on_housekeeping
        self.held: HeldTasks = HeldTasks(
            PrefetchWindow(config),
            on_ended=lambda: completer.wake(),
            on_room=lambda: dispatcher.wake(),
        )
        held = self.held
        self.lifecycle = lifecycle = Lifecycle(worker_id, held, supervisor)
        self.executor = executor = Executor(config.threads, shared, lifecycle, held)
        self.timeouts = TimeoutMonitor(executor.running.slots, lifecycle, held, config.grace)
        schedules = ScheduleSync(lifecycle, on_declared) if on_declared else None
        completer = Completer(
            lifecycle,
            held,
            RunningSync(held, executor.running, self.timeouts.interrupt),
            on_recorded=self._on_recorded,
            on_change=self._on_completer_change,
            offer=lambda attempts: self._dispatcher.offer(attempts),
        )
        dispatcher = Dispatcher(
            config,
            lifecycle,
            held,
            executor,
            can_record=lambda: completer.can_record,
            awaits_schedules=lambda: schedules is not None and not schedules.has_declared,
            suspect=suspect,
        )
        self._monitor = EngineMonitor(
            shared,
            lifecycle,
            held,
            executor,
            failing_since=lambda: [completer.failing_since, dispatcher.failing_since],
            is_writing=lambda: dispatcher.query is not None or completer.has_unwritten_stats,
        )
        # A supervisor listens for housekeeping itself.
        channels = [notify.CHANNEL] if supervisor else [notify.CHANNEL, notify.HOUSEKEEPING_CHANNEL]
        self.listener = Listener(self.hint, *channels)
        self._completer, self._dispatcher = completer, dispatcher
        self._database_loops: list[DatabaseLoop] = [dispatcher, completer, self.listener]
        self._database_loops += [schedules] if schedules else []
        lifecycle.when_claiming_stops(self._monitor.wake, completer.wake)

    @worker_signals()
    def run(self) -> None:
        """Run tasks until told to stop, and until all that have begun are recorded."""
        watchdog = Watchdog(*self._database_loops)
        loops = (*self._database_loops, self.timeouts, self._monitor, watchdog)
        for loop in loops:
            loop.start()
        try:
            self.executor.run()
        finally:
            stop_all(*loops)

    def hint(self, topic: str) -> None:
        """Pass a notification to the role that it is for."""
        if topic == notify.CANCELLED:
            self._completer.check_claims_now()
        elif topic == notify.HOUSEKEEPING:
            self._on_housekeeping()
        else:
            self._dispatcher.hint(topic)

    def _on_recorded(self, attempts: list[Attempt]) -> None:
        self.executor.running.forget(attempts)
        self._monitor.check_caution(attempts)
        self._dispatcher.on_recorded()

    def _on_completer_change(self) -> None:
        (self._monitor if self.lifecycle.is_ending else self._dispatcher).wake()
