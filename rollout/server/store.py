"""This least-recently-used store is bounded in bytes."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class Store(Generic[V]):
    """Each value names the parts that it holds. A part that several values share, as turns do, is counted once."""

    def __init__(self, max_bytes: int, size_of: Callable[[Any], int], max_values: int | None = None) -> None:
        self._max_bytes, self._size_of, self._max_values = max_bytes, size_of, max_values
        self._values: OrderedDict[Hashable, tuple[V, list[Any]]] = OrderedDict()
        self._holders: Counter[int] = Counter()  # This and `_sizes` go by a part's `id`.
        self._sizes: dict[int, int] = {}
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Hashable) -> V | None:
        if key not in self._values:
            return None
        self._values.move_to_end(key)
        return self._values[key][0]

    def put(self, key: Hashable, value: V, parts: Iterable[Any]) -> None:
        """Store the value and evict the oldest ones. A value that alone is over the limit is not stored."""
        if key in self._values:
            self._remove(key)
        self._values[key] = value, (held := [*parts])
        for part in held:
            if id(part) not in self._sizes:
                self._sizes[id(part)] = self._size_of(part)
                self.nbytes += self._sizes[id(part)]
            self._holders[id(part)] += 1
        if sum(self._sizes[id(part)] for part in held) > self._max_bytes:
            self._remove(key)
        while self.nbytes > self._max_bytes or (self._max_values is not None and len(self) > self._max_values):
            self._remove(next(iter(self._values)))

    def _remove(self, key: Hashable) -> None:
        for part in self._values.pop(key)[1]:
            self._holders[id(part)] -= 1
            if not self._holders[id(part)]:
                del self._holders[id(part)]
                self.nbytes -= self._sizes.pop(id(part))
