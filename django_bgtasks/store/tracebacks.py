"""Formats tracebacks, and remembers the text of each stack for the next error that has it."""

import traceback
from traceback import StackSummary, TracebackException
from types import TracebackType

_MOST_STACKS = 100

_stacks: dict[tuple[object, ...], StackSummary] = {}


class _FormattedStack(StackSummary):
    """Formats a stack only once, as reading and parsing its lines is most of an error's cost."""

    def __init__(self, frames: TracebackType) -> None:
        super().__init__(traceback.extract_tb(frames))
        self._lines = super().format()

    def format(self, **options: object) -> list[str]:
        return self._lines


def summarize(error: BaseException) -> TracebackException:
    """Return what `TracebackException.from_exception` would."""
    summary = TracebackException.from_exception(error, limit=0)
    pending: list[tuple[TracebackException | None, BaseException | None]] = [(summary, error)]
    while pending:
        part, raised = pending.pop()
        if part is None or raised is None:
            continue
        if raised.__traceback__ is not None:
            part.stack = _stack_of(raised.__traceback__)
        pending += [(part.__cause__, raised.__cause__), (part.__context__, raised.__context__)]
        if isinstance(raised, BaseExceptionGroup):
            pending += zip(part.exceptions or (), raised.exceptions, strict=False)
    return summary


def _stack_of(frames: TracebackType) -> StackSummary:
    places: list[object] = []
    entry: TracebackType | None = frames
    while entry is not None:
        code = entry.tb_frame.f_code
        places += code.co_filename, code.co_name, entry.tb_lineno, entry.tb_lasti
        entry = entry.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _FormattedStack(frames)
    return stack
