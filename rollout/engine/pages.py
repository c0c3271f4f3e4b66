"""The page pool records which pages of the KV cache are in use, and which prefix each one holds."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

PAGE_SIZE = 16


@dataclass(eq=False, slots=True)
class Page:
    """A page is a node of the prefix tree. Its keys and values follow from its own inputs and its ancestors'."""

    number: int
    parent: "Page | None" = None
    users: int = 1
    ids: list[int] = field(default_factory=list)  # These positions have been computed.
    latents: dict[int, Tensor] = field(default_factory=dict)  # The key is an offset at which the id is -1.
    children: dict[int, list["Page"]] = field(default_factory=dict)  # The key is a child's first id.

    def unlink(self) -> None:
        if self.parent:
            siblings = self.parent.children[self.ids[0]]
            siblings.remove(self)
            if not siblings:
                del self.parent.children[self.ids[0]]

    def common_length(self, ids: list[int], latents: Mapping[int, Tensor], start: int) -> int:
        """Count how many of `ids`, which begin at position `start` of their sequence, this page holds."""
        length = common_length(self.ids, ids)
        for offset, latent in self.latents.items():
            if offset < length and not same_latent(latent, latents[start + offset]):
                return offset
        return length


@dataclass(frozen=True)
class Prefix:
    pages: list[Page]  # These pages are full, so they can be shared.
    partial: Page | None  # This page holds the rest, and has to be copied before it is written to.
    length: int


class PagePool:
    """Page 0 is never given out: the padding of a CUDA graph's batch writes there.

    A page without users stays in the prefix tree until it is needed, and the least recently used goes first.
    """

    def __init__(self, count: int, most_cached: int) -> None:
        self.count, self._most_cached = count, most_cached
        self._root = Page(0)
        self._touched = 0  # Higher pages have never been used, and on a CPU they take no memory.
        self._free: list[int] = []
        self._cached: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.count - self._touched + len(self._free) + len(self._cached)

    def take(self) -> Page:
        if self._free:
            return Page(self._free.pop())
        if self._touched < self.count and len(self._cached) <= self._most_cached:
            self._touched += 1
            return Page(self._touched)
        old, _ = self._cached.popitem(last=False)
        old.unlink()
        return Page(old.number)

    def publish(self, page: Page, parent: Page | None) -> None:
        """Let other sequences find a page that has begun to fill."""
        page.parent = parent or self._root
        page.parent.children.setdefault(page.ids[0], []).append(page)

    def share(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.users += 1
            self._cached.pop(page, None)

    def release(self, pages: list[Page], reusable: bool) -> None:
        for page in reversed(pages):  # A page must be evicted before its parent.
            page.users -= 1
            if page.users:
                continue
            if page.parent and reusable:
                self._cached[page] = None
            else:
                page.unlink()
                self._free.append(page.number)

    def match(self, ids: list[int], latents: Mapping[int, Tensor], limit: int) -> Prefix:
        """Find the longest computed prefix of a sequence, up to `limit` positions."""
        pages: list[Page] = []
        for start in range(0, limit, PAGE_SIZE):
            own = ids[start : min(start + PAGE_SIZE, limit)]
            best, longest = None, 0
            for page in (pages[-1] if pages else self._root).children.get(own[0], ()):
                if (length := page.common_length(own, latents, start)) > longest:
                    best, longest = page, length
                    if longest == len(own):
                        break
            if best is None or longest < PAGE_SIZE:
                return Prefix(pages, best, start + longest)
            pages.append(best)
        return Prefix(pages, None, len(pages) * PAGE_SIZE)


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def same_latent(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first, second)


def common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:  # This usual case is compared at C's speed.
        return length
    return next(index for index in range(length) if first[index] != second[index])
