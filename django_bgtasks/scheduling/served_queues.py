"""Says which queues a worker serves, given their names or shell-style patterns such as "shop-*"."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Self

_EXCLUDED = 0


class ServedQueues:
    """Holds the queues that one worker serves. `name in served` says whether it serves that one.

    `weights` is what the worker's row stores: a weight for each name or pattern, with 0 for those
    that are excluded. None serves every queue.
    """

    def __init__(self, weights: Mapping[str, int] | None) -> None:
        self.weights = weights
        entries = {"*": 1} if weights is None else weights
        self._included = {entry: weight for entry, weight in entries.items() if weight}
        self._excluded = [entry for entry, weight in entries.items() if not weight]
        # The most specific comes first, so that "*,shop-*:3" means the same in either order.
        patterns = filter(_is_pattern, self._included)
        self._patterns = sorted(patterns, key=lambda each: len(each.replace("*", "")), reverse=True)

    @classmethod
    def of(cls, weights: Mapping[str, int] | None, excluded: Iterable[str]) -> Self:
        """Combine the two options. Raise `ValueError` if they contradict each other."""
        if not (exclusions := dict.fromkeys(excluded, _EXCLUDED)):
            return cls(weights)
        weights = weights or {"*": 1}
        for entry in weights:
            for exclusion in exclusions:
                # Only a "*" is sure to cover all that another pattern matches.
                is_comparable = not (_is_pattern(entry) and set(exclusion) & set("?["))
                if entry == exclusion or (is_comparable and _matches(entry, exclusion)):
                    raise ValueError(
                        f"excluding {exclusion!r} leaves nothing of {entry!r} to serve. "
                        "Change the queues or the excluded queues."
                    )
        return cls({**weights, **exclusions})

    def __contains__(self, queue_name: str) -> bool:
        return self.weight(queue_name) != _EXCLUDED

    def __str__(self) -> str:
        """Return a description such as "mail:3, shop-* except shop-eu"."""
        entries = [name if n == 1 else f"{name}:{n}" for name, n in self._included.items()]
        included = "all" if entries == ["*"] else ", ".join(entries)
        return f"{included} except {', '.join(self._excluded)}" if self._excluded else included

    @property
    def names(self) -> list[str]:
        """The served queues that are given by name, and so are known before they have a task."""
        return [entry for entry in self._included if not _is_pattern(entry)]

    def weight(self, queue_name: str) -> int:
        """Return the weight of the queue's own name, or else of its pattern. 0 means not served."""
        if any(_matches(queue_name, exclusion) for exclusion in self._excluded):
            return _EXCLUDED
        if queue_name in self._included:
            return self._included[queue_name]
        matching = (each for each in self._patterns if _matches(queue_name, each))
        return next((self._included[each] for each in matching), _EXCLUDED)


def _is_pattern(entry: str) -> bool:
    return not set(entry).isdisjoint("*?[")


def _matches(queue_name: str, entry: str) -> bool:
    # A queue's own name may have brackets in it.
    return queue_name == entry or fnmatchcase(queue_name, entry)
