"""Runs work in a forked process.

A faulty kernel spoils its process's CUDA context for good, and may never end. A fork saves
importing torch again, but needs a parent that has used neither CUDA nor torch's threads.
"""

import multiprocessing
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from bench.errors import BenchError, describe

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")

_MOST_LOSSES = 3
_GRACE_SECONDS = 3


class ChildError(BenchError):
    """A child raised, died or hung before it gave its next value."""


def _serve(produce: Callable[[], Iterable[object]], pipe: Connection) -> None:
    try:
        for value in produce():
            pipe.send(value)
    except BenchError as error:
        pipe.send(ChildError(str(error)))
    except KeyboardInterrupt:
        pass  # The terminal has told the parent too.
    except Exception as error:
        traceback.print_exc()
        pipe.send(ChildError(describe(error)))


class Child(Generic[_Value]):
    """A process that starts at once, and sends back what `produce` yields."""

    def __init__(self, produce: Callable[[], Iterable[_Value]]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(produce, far_end))
        self._process.start()
        far_end.close()

    def receive(self, patience_seconds: float | None = None) -> _Value:
        if not self._pipe.poll(patience_seconds):
            raise ChildError(f"no result in {patience_seconds} s")
        try:
            value: _Value | ChildError = self._pipe.recv()
        except EOFError:
            self._process.join()
            raise ChildError(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(value, ChildError):
            raise value
        return value

    def wait(self) -> None:
        """Lets a child that has given all its values clean up."""
        self._process.join()

    def close(self) -> None:
        self._process.terminate()
        self._process.join(_GRACE_SECONDS)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def map_isolated(
    produce: Callable[[Sequence[_Item]], Iterable[_Value]],
    items: Sequence[_Item],
    patience_seconds: float | None,
) -> Iterator[tuple[_Item, _Value | ChildError]]:
    """Pairs each item with its value. When an item costs a process, a new one takes the rest."""
    pending = list(items)
    for _ in range(_MOST_LOSSES):
        if not pending:
            return
        with closing(Child(lambda: produce(pending))) as child:
            try:
                while pending:
                    value = child.receive(patience_seconds)
                    yield pending.pop(0), value
                child.wait()
            except ChildError as error:
                yield pending.pop(0), error
    for item in pending:
        yield item, ChildError(f"not tried, after {_MOST_LOSSES} lost processes")
