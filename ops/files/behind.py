"""A writer on a thread of its own. Making its tensors stays on the caller's, where Ctrl-C and Cancel arrive."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

Stream = Generator[tuple[str, Tensor]]
_Item = tuple[str, Tensor] | Exception | None  # None is the end
Written = TypeVar("Written")


@dataclass(frozen=True)
class Writer(Generic[Written]):
    outcome: Future[Written]
    waiting: queue.Queue[_Item]

    def hand(self, item: _Item) -> None:
        """Waits for room. A writer that has failed takes nothing more."""
        while not self.outcome.done():
            with contextlib.suppress(queue.Full):
                return self.waiting.put(item, timeout=0.05)


def _received(waiting: queue.Queue[_Item]) -> Stream:
    while (item := waiting.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item


@contextlib.contextmanager
def behind(write: Callable[[Stream], Written], ahead: int) -> Iterator[Writer[Written]]:
    """`write` gets what the block hands over, while up to `ahead` tensors wait. After the block it has an outcome.

    If the block raises, so does the stream that `write` reads.
    """
    waiting: queue.Queue[_Item] = queue.Queue(maxsize=ahead)
    with ThreadPoolExecutor(1, "w6a8-write") as thread:
        writer = Writer(thread.submit(write, _received(waiting)), waiting)
        try:
            yield writer
            writer.hand(None)
        except BaseException:
            writer.hand(InterruptedError("making its tensors stopped"))
            raise
