"""A bounded cache, for values that `functools.lru_cache` cannot make from their key alone."""

import itertools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LRUCache(Generic[K, V]):
    """Holds at most `size` values, and evicts the least recently used.

    Threads can share it. It has no lock, so neither a fork nor Ctrl-C can leave one held.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._entries: dict[K, _Entry[V]] = {}
        self._clock = itertools.count()

    def get(self, key: K) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.last_used = next(self._clock)
        return entry.value

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """Two threads that miss at the same time both call `make`."""
        if (value := self.get(key)) is None:
            self[key] = value = make()
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[key] = _Entry(value, next(self._clock))
        self.trim(self.size)

    def trim(self, size: int) -> None:
        """Evict until at most `size` values are left, as to free their memory before making another."""
        if len(self._entries) > size:
            newest_first = sorted(self._entries.copy().items(), key=lambda item: -item[1].last_used)
            for key, _ in newest_first[size:]:
                self.pop(key)

    def pop(self, key: K) -> V | None:
        entry = self._entries.pop(key, None)
        return None if entry is None else entry.value

    def clear(self) -> None:
        self._entries.clear()

    def values(self) -> list[V]:
        return [entry.value for entry in self._entries.copy().values()]

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)


class _Entry(Generic[V]):
    def __init__(self, value: V, last_used: int) -> None:
        self.value, self.last_used = value, last_used
