"""Keeps a few of any number of items, so that memory does not grow with a search's trials."""

import heapq
import random
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Least(Generic[Item]):
    """Keeps the `most` items that have the least keys."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._heap: list[tuple[float, int, Item]] = []
        # Of all that were offered.
        self.count = 0

    def offer(self, key: float, item: Item) -> None:
        self.count += 1
        push = heapq.heappush if len(self._heap) < self._most else heapq.heappushpop
        push(self._heap, (-key, -self.count, item))

    def items(self) -> list[Item]:
        """The least first."""
        return [item for _, _, item in sorted(self._heap, reverse=True)]


class Sample(Least[Item]):
    """Draws at random. Every Nth row of an ordered table could miss a parameter's values."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._random = random.Random(0)

    def add(self, item: Item) -> None:
        self.offer(self._random.random(), item)
