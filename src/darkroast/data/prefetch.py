"""Making the next items in threads while the current one is used."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stream(Generic[Result]):
    """The endless sequence make(0), make(1), ...

    An item depends on its index alone, so `position` is all that a resumed run needs.
    """

    def __init__(self, make: Callable[[int], Result], *, workers: int = 1, ahead: int = 2) -> None:
        self.position = 0
        self.workers = workers
        self.finish: Callable[[Result], Result] = lambda item: item  # also runs in the threads
        self._make, self._ahead = make, max(ahead, workers)
        self._pool: ThreadPoolExecutor | None = None
        self._pending: dict[int, Future[Result]] = {}

    def __iter__(self) -> Iterator[Result]:
        return self

    def __next__(self) -> Result:
        if not self.workers:
            result = self._item(self.position)
        else:
            if self.position not in self._pending:
                self.discard()
            self._pool = self._pool or ThreadPoolExecutor(self.workers, "darkroast-loader")
            for index in range(self.position, self.position + self._ahead + 1):
                if index not in self._pending:
                    self._pending[index] = self._pool.submit(self._item, index)
            result = self._pending.pop(self.position).result()
        self.position += 1
        return result

    def _item(self, index: int) -> Result:
        return self.finish(self._make(index))

    def discard(self) -> None:
        """Forget the items made ahead, because the position or their source is about to change."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._pending.clear()


def read_ahead(items: Iterable[Item], ahead: int = 2) -> Iterator[Item]:
    """The same items, each made a little early in another thread."""
    boxed = ([item] for item in items)
    with ThreadPoolExecutor(1, "darkroast-reader") as pool:
        pending: deque[Future[list[Item]]] = deque(
            pool.submit(next, boxed, []) for _ in range(ahead)
        )
        while box := pending.popleft().result():
            pending.append(pool.submit(next, boxed, []))
            yield box[0]


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    return read_ahead(map(function, items))
