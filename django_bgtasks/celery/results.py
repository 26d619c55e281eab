"""Defines the result back end behind `bgtasks://`.

A task that simply returns short JSON has it written with its row, at no further cost. Any other
state is a record of its own. Of the two, the newer one counts.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from celery import exceptions, states
from celery.app.task import Context
from celery.backends.base import BaseBackend
from celery.result import GroupResult, result_from_tuple
from django.db.transaction import TransactionManagementError
from kombu import serialization
from kombu.exceptions import KombuError
from kombu.utils.encoding import ensure_bytes

from django_bgtasks.celery import aborts, attempts, chords
from django_bgtasks.celery.blocking import off_event_loop
from django_bgtasks.celery.messages import Envelope
from django_bgtasks.codec.plain import dump_if_plain
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import batches
from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.models import Task
from django_bgtasks.scheduling.backoff import IdleSleep
from django_bgtasks.status import Status
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.celery import records, rows
from django_bgtasks.worker.engine.shared_state import LONGEST_KEPT_RESULT

Meta = dict[str, Any]
_IDS_AT_ONCE = 500
_LONGEST_PAUSE = 0.1
_FORGOTTEN = "is_forgotten"


class Backend(chords.Chords, BaseBackend):  # type: ignore[misc]
    """Keeps the states and results of Celery's tasks in the queue's database."""

    supports_autoexpire = supports_native_join = True

    def _store_result(
        self,
        task_id: str,
        result: object,
        state: str,
        traceback: str | None = None,
        request: Context | None = None,
        **kwargs: object,
    ) -> object:
        if run := _run_of(task_id):
            is_return_value = state == states.SUCCESS and run.has_returned
            if is_return_value and run.has_own_row and self._leave_to_row(run, result, request):
                return result
            run.has_own_row = False
        elif self._get_task_meta_for(task_id)["status"] == states.SUCCESS:
            # As in Celery's own back ends, a latecomer does not undo a success.
            return result
        meta = self._get_result_meta(result, state, traceback, request) | {"task_id": task_id}
        self._write(task_id, records.STATE, meta)
        return result

    def mark_as_done(self, task_id: str, *args: object, **kwargs: object) -> None:
        if run := _run_of(task_id):
            run.has_returned = True
        super().mark_as_done(task_id, *args, **kwargs)

    def _leave_to_row(self, run: attempts.Run, result: object, request: Context | None) -> bool:
        if request is None or request.children or self.serializer != "json":
            return False
        if result is not None:
            if len(text := self.encode(result)) > LONGEST_KEPT_RESULT:
                # A crash before the row is written would lose it.
                return False
            try:
                result = msgspec.json.decode(text)
            except msgspec.DecodeError:  # Such as NaN.
                return False
            if result == attempts.IGNORED or not dump_if_plain(result, (result,)):
                return False
        run.result = result
        return True

    @off_event_loop
    def _write(self, celery_id: str, name: str, value: object) -> None:
        data = ensure_bytes(self.encode(value))
        attempts.check_connection()
        records.write(records.digest(celery_id), name, data, keep=self.expires)

    def _forget(self, task_id: str) -> None:
        self._write(task_id, records.STATE, _pending(task_id) | {_FORGOTTEN: True})

    def _get_task_meta_for(self, task_id: str) -> Meta:
        return self._read([str(task_id)])[str(task_id)]

    @off_event_loop
    def _read(self, celery_ids: list[str]) -> dict[str, Meta]:
        # Rows first: a task writes its record before its row is finished.
        found = rows.latest(celery_ids)
        stored = records.read(records.STATE, celery_ids)
        return {each: self._meta(each, found.get(each), stored.get(each)) for each in celery_ids}

    def _meta(self, celery_id: str, row: rows.Row | None, record: records.Record | None) -> Meta:
        meta: Meta = self.decode_result(record.value) if record else _pending(celery_id)
        is_final = meta.pop(_FORGOTTEN, False) or meta["status"] in states.READY_STATES
        if row is None:
            return meta
        if record and is_final:
            if record.stored_at >= row.since:
                return meta
            # It is from before someone retried the task, or used its id again.
            meta = _pending(celery_id)
        return self._meta_of_row(row) or meta

    def _meta_of_row(self, row: rows.Row) -> Meta | None:
        """Return the state that a row tells of, if it has ended and has a result to give."""
        if (finished_at := row.finished_at) is None:
            return None
        if self.expires and time.time() - finished_at.timestamp() > self.expires:
            return None
        envelope = Envelope.of(StoredOptions.decode(row.terms))
        request, traceback = envelope.as_request(), None
        if row.status == Status.SUCCEEDED:
            state, result = states.SUCCESS, self._result_in(row)
            if (is_ignored := request["ignore_result"]) is None:
                # `send_task` leaves the choice to the task.
                task_code = self.app.tasks.get(request["task"])
                is_ignored = task_code is not None and task_code.ignore_result
            if is_ignored or result == attempts.IGNORED:
                return None
        else:
            state = states.REVOKED if row.status == Status.CANCELLED else states.FAILURE
            task = Task.rows.get(pk=row.id)
            result, traceback = aborts.as_exception(task), (task.error and task.error.traceback)
        if self.app.conf.result_extended:
            with suppress(KombuError):
                request = envelope.open(Task.rows.get(pk=row.id).payload, self.accept)
        meta: Meta = self._get_result_meta(result, state, traceback or None, Context(request))
        return meta | {"task_id": row.ref, "date_done": finished_at.isoformat()}

    def _result_in(self, row: rows.Row) -> object:
        text = row.encoded_result
        return text and serialization.loads(text, "application/json", "utf-8")

    def wait_for(
        self,
        task_id: str,
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_interval: Callable[[], object] | None = None,
    ) -> Meta:
        self._ensure_not_eager()
        [(_, meta)] = self.get_many([task_id], timeout, interval, on_interval=on_interval)
        if on_interval is not None and meta["status"] in states.PROPAGATE_STATES:
            # It raises the error of an earlier task, which a slower failure would have let it see.
            on_interval()
        return meta

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = 0.5,
        no_ack: bool = True,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
    ) -> Iterator[tuple[str, Meta]]:
        """Yield each task's id and result once it is ready. Look often at first, then less so."""
        waiting = {str(each): each for each in task_ids}
        deadline = real_monotonic() + (math.inf if timeout is None else timeout)
        pause = IdleSleep(0.002, min(interval or _LONGEST_PAUSE, _LONGEST_PAUSE))
        call_at = real_monotonic() + _LONGEST_PAUSE
        while True:
            for batch in batches(list(waiting), _IDS_AT_ONCE):
                for celery_id, meta in self._read(batch).items():
                    if meta["status"] in states.READY_STATES:
                        if on_message is not None:
                            on_message(meta)
                        yield waiting.pop(celery_id), meta
            if not waiting:
                return
            if on_interval is not None and (began := real_monotonic()) >= call_at:
                on_interval()
                # It may look up every task that came before, so it gets a tenth of the time.
                call_at = began + max(10 * (real_monotonic() - began), _LONGEST_PAUSE)
            _check_wait(deadline)
            time.sleep(max(min(pause.next(), deadline - real_monotonic()), 0))

    def _save_group(self, group_id: str, result: GroupResult) -> GroupResult:
        self._write(group_id, records.GROUP, {"result": result.as_tuple()})
        return result

    @off_event_loop
    def _restore_group(self, group_id: str) -> Meta | None:
        if record := records.read(records.GROUP, [group_id]).get(group_id):
            return {"result": result_from_tuple(self.decode(record.value)["result"], self.app)}
        return None

    @off_event_loop
    def _delete_group(self, group_id: str) -> None:
        records.delete(records.digest(group_id), records.GROUP)


def _run_of(task_id: str) -> attempts.Run | None:
    run = attempts.current()
    return run if run is not None and run.celery_id == task_id else None


def _pending(task_id: str) -> Meta:
    return {"task_id": task_id, "status": states.PENDING, "result": None}


def _check_wait(deadline: float) -> None:
    """Raise if the time is up, or if the wait may never end."""
    hint = ""
    if queue_connection().in_atomic_block:
        hint = (
            " No worker sees a task before its transaction commits. Call get() after the atomic() "
            "block, mark the view with @transaction.non_atomic_requests, or in a test call "
            "run_tasks() first."
        )
        if deadline == math.inf:
            raise TransactionManagementError(f"get() needs a timeout inside a transaction.{hint}")
    if real_monotonic() >= deadline:
        raise exceptions.TimeoutError(f"The operation timed out.{hint}")
