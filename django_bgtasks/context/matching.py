"""Decides whether a stored place belongs to the loop that is about to begin.

A loop's identity is its name, if it has one, and its query or first item. Nothing shows what work
its body does, so two loops with one identity (duplicates) could take each other's place. Once a
task shows that it may have two, their place is marked ambiguous, and they always start over.
"""

import logging
from secrets import token_hex
from time import monotonic
from typing import NoReturn

from django.utils import timezone

from django_bgtasks.context.places import Identity, LoopState, Place
from django_bgtasks.context.querysets import to_timestamp
from django_bgtasks.context.scopes import Scope
from django_bgtasks.context.sources import Position, Source
from django_bgtasks.exceptions import AmbiguousLoop, Unresumable

logger = logging.getLogger(__name__)

_DUPLICATES = (
    "Two iterate() loops go through the same items, and one resumed from a place that may be the "
    "other's, so it may have skipped items. Give each loop its own name=."
)


def begin_loop(scope: Scope, name: str | None, source: Source) -> tuple[LoopState, list[Position]]:
    """Give a loop its place. Also return the stored positions that it did not resume from."""
    label = "loop" if name is None else f"loop {name}"
    digest, times = source.identity()
    now = to_timestamp(timezone.now())
    claimed_at = now - (monotonic() - scope.storage.attempt.claim.at)
    identity = Identity(f"{digest} {label}", times, claimed_at, now)
    duplicates = _mark_duplicates(scope, identity)

    group = scope.row_name(label, "places")
    stored = _stored_places(scope, group)
    rows = [row for row, place in stored.items() if identity.matches(place.identity)]
    row = rows[0] if rows else scope.row_name(label, identity.digest, str(times))
    found = stored.pop(row) if rows else None
    if duplicates or len(rows) > 1 or (found and found.is_ambiguous):
        place = Place(found.identity if found else identity, is_ambiguous=True, run=token_hex(8))
    elif found and name is None and found.position.is_end and found.history != scope.history:
        # The retry came another way, so it may have passed over the loop that finished.
        place = Place(found.identity, run=token_hex(8))
    else:
        place = found or Place(identity)
    place.history = scope.history

    loop = LoopState(row, group, identity, place, place is found, bool(duplicates))
    if scope not in duplicates.values():
        scope.loops.setdefault(identity.digest, []).append(loop)
    scope.add_row(row)
    scope.add_to_history(identity.digest)
    if loop.has_resumed:
        return loop, []
    return loop, [each.position for each in ([found] if found else stored.values())]


def check_nesting(scope: Scope, loop: LoopState, item: Scope) -> None:
    """Note whether a finished item ran a loop like its own, as in a pass over all pairs."""
    if loop.identity.digest in item.loops:
        if not loop.has_duplicate:
            loop.place.nests_itself, loop.place.is_ambiguous = True, False
    elif loop.place.nests_itself and loop.has_resumed and loop.place.position == loop.start:
        # The place is that of nested loops, so this may be a loop that follows their `break`.
        loop.place.is_ambiguous = True
        scope.save_loop_at_end(loop)
        _start_over(scope)


def before_checkpoint(scope: Scope) -> None:
    """Mark the unnamed loops that have ended, as a retry may pass over them to a duplicate."""
    for outer in scope.outwards():
        while outer.ended_loops:
            loop = outer.ended_loops.pop()
            loop.precedes_checkpoint = True
            _mark_ambiguous(outer, loop)


def _mark_duplicates(scope: Scope, identity: Identity) -> dict[LoopState, Scope]:
    """Mark and return this attempt's earlier loops that have this identity, with their scopes."""
    duplicates, enclosing = {}, scope.enclosing_loops()
    for outer in scope.outwards():
        for other in outer.loops.get(identity.digest, ()):
            # A loop with other times may have taken this one's place, if the clock moved as far.
            if identity.matches(other.identity) or identity.matches(other.place.identity):
                duplicates[other] = outer
        # An item may have been left by `break`, but the end of a step is certain.
        if outer.loop is None:
            break
    if all(other in enclosing and other.place.nests_itself for other in duplicates):
        return {}
    for other, outer in duplicates.items():
        other.has_duplicate |= other not in enclosing
        _mark_ambiguous(outer, other)
    if resumed := [other for other in duplicates if other.has_resumed]:
        # A task whose checkpoint says that the loop is done would not go through it again.
        if any(other.precedes_checkpoint for other in resumed):
            raise Unresumable(_DUPLICATES)
        _start_over(scope)
    return duplicates


def _mark_ambiguous(scope: Scope, loop: LoopState) -> None:
    if not loop.place.is_ambiguous:
        loop.place.is_ambiguous = True
        scope.save_loop_at_end(loop)
        scope.save_loop(loop)


def _start_over(scope: Scope) -> NoReturn:
    attempt = scope.storage.attempt
    logger.warning("%s #%d starts over. %s", attempt.name, attempt.id, _DUPLICATES)
    raise AmbiguousLoop(_DUPLICATES)


def _stored_places(scope: Scope, group: str) -> dict[str, Place]:
    if group not in scope.stored_places:
        rows = scope.storage.read_group(group)
        scope.stored_places[group] = {name: Place.decode(text) for name, text in rows.items()}
    return scope.stored_places[group]
