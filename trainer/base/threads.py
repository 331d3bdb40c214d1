"""Work on another thread."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Flag(Protocol):
    def is_set(self) -> bool: ...


def in_background(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def one_ahead(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, but a thread makes the next result while this one is in use."""
    with ThreadPoolExecutor(1) as thread:
        ahead: deque[Future[R]] = deque()
        for item in items:
            ahead.append(thread.submit(work, item))
            if len(ahead) > 1:
                yield ahead.popleft().result()
        yield from (last.result() for last in ahead)


def one_behind(work: Callable[..., object], calls: Iterable[tuple[object, ...]]) -> None:
    """A thread calls `work` with each of these arguments while the next are made, even if making those fails."""
    deque(one_ahead(lambda arguments: work(*arguments), calls), maxlen=0)
