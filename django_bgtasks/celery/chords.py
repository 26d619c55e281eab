"""Calls a chord's body once all of its header has returned. Nothing polls."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend
from celery.canvas import Signature, maybe_signature
from celery.exceptions import ChordError
from celery.result import AsyncResult, GroupResult, ResultSet, allow_join_result
from celery.utils.functional import _regen
from django.db import Error
from kombu.utils.encoding import ensure_bytes

from django_bgtasks.celery import attempts
from django_bgtasks.celery.blocking import off_event_loop
from django_bgtasks.db.transactions import transactional
from django_bgtasks.store.celery import chords

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """Says how one task of a header ended."""

    task_id: str
    state: str
    result: Any

    @property
    def has_failed(self) -> bool:
        return self.state in states.PROPAGATE_STATES


class Chords(Backend):  # type: ignore[misc]
    """Joins chords, as a part of the result back end."""

    def apply_chord(self, header_result_args: Sequence[Any], body: Signature, **_: object) -> None:
        """Keep the shape of a header that has groups in it, for the body gets nested lists."""
        # Celery's lazy list must stay unread, so that its tasks are sent as they are made.
        if not isinstance(header_result_args[1], _regen):
            header = self.app.GroupResult(*header_result_args)
            if any(isinstance(each, GroupResult) for each in header.results):
                header.save(backend=self)

    @off_event_loop
    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        chords.set_size(group_id, chord_size)

    @off_event_loop
    @transactional
    def add_to_chord(self, chord_id: str, result: AsyncResult) -> None:
        chords.lock(chord_id, add=-1)

    def on_chord_part_return(
        self, request: Context, state: str, result: object, **kwargs: object
    ) -> None:
        if not (request.group and request.id):
            return
        attempts.check_connection()
        part = Part(request.id, state, self.encode_result(result, state))
        if (error := self._add_part(request, part)) is not None:
            try:
                raise error
            except ChordError:
                logger.warning("Chord %s failed: %s", request.group, error)
                self.chord_error_from_stack(maybe_signature(request.chord, app=self.app), error)

    @transactional
    def _add_part(self, request: Context, part: Part) -> ChordError | None:
        """Store a part. The last one sends the body, or returns why it cannot be sent."""
        chord_id, value = request.group, ensure_bytes(self.encode(list(part)))
        chords.lock(chord_id, add=1)
        missing, earlier = chords.standing(chord_id, part.task_id)
        if earlier is not None:
            # The task has run again, which matters only if that has mended a failure.
            chords.lock(chord_id, add=-1)
            if part.has_failed or not Part(*self.decode(earlier)).has_failed:
                return None
            chords.remove_part(chord_id, part.task_id)
            missing = None if missing is None else missing + 1
        chords.add_part(chord_id, part.task_id, request.group_index, value)
        if missing != 0:
            return None
        parts = [Part(*self.decode(each)) for each in chords.parts(chord_id)]
        if failed := next((each for each in parts if each.has_failed), None):
            return None if earlier is not None else self._error_of(failed)
        try:
            maybe_signature(request.chord, app=self.app).delay(self._results(chord_id, parts))
        except Error:
            raise
        except Exception as cause:
            return _caused_by(cause, f"Callback error: {cause!r}")
        chords.delete(chord_id)
        return None

    def _error_of(self, part: Part) -> ChordError:
        cause = self.exception_to_python(part.result)
        return _caused_by(cause, f"Dependency {part.task_id} raised {cause!r}")

    def _results(self, chord_id: str, parts: list[Part]) -> object:
        """Return the parts' results, in the shape of the header."""
        if (header := self.restore_group(chord_id, cache=False)) is None:
            return [part.result for part in parts]
        by_id = {part.task_id: part.result for part in parts}

        def result_of(node: AsyncResult | ResultSet) -> object:
            if isinstance(node, ResultSet):
                return [result_of(each) for each in node.results]
            if node.id in by_id:
                return by_id[node.id]
            with allow_join_result():
                return node.get(timeout=self.app.conf.result_chord_join_timeout)

        return result_of(header)


def _caused_by(cause: BaseException | None, message: str) -> ChordError:
    error = ChordError(message)
    error.__cause__ = cause
    return error
