"""Processes in which the optional peers compile side by side, and are later timed.

These peers compile each kernel as they first run it, and FlashInfer keeps it only in memory.
"""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

from bench import tuning
from bench.isolation import Child, ChildError, map_isolated
from bench.results import Outcome
from bench.suites import Job

Cell = tuple[Job, int]

_PATIENCE_SECONDS = 600
#: Each takes up to 10 GB of the GPU's memory while it compiles.
_MOST_AT_ONCE = 7


def make_limit() -> AbstractContextManager[object]:
    cores = len(os.sched_getaffinity(0))
    return multiprocessing.get_context("fork").Semaphore(min(cores, _MOST_AT_ONCE))


class Worker:
    """Starts to compile one peer's kernels for `jobs`, as soon as the shared `limit` lets it."""

    def __init__(self, name: str, jobs: list[Job], limit: AbstractContextManager[object]) -> None:
        self._name = name
        self._requests = multiprocessing.get_context("fork").SimpleQueue()
        self._child: Child[Outcome] | None = Child(partial(self._serve, jobs, limit))

    def _serve(self, jobs: list[Job], limit: AbstractContextManager[object]) -> Iterator[Outcome]:
        with limit:
            tuning.rehearse(self._name, jobs)
            tuning.free_memory()
        yield {"status": "ok"}
        while True:
            yield from tuning.measure(self._name, self._requests.get())
            tuning.free_memory()

    def _receive(self) -> Outcome | ChildError:
        assert self._child
        try:
            return self._child.receive(_PATIENCE_SECONDS)
        except ChildError as error:
            self.close()
            return error

    def wait(self) -> None:
        """Until it has compiled. Whatever fails there is reported when its cell is measured."""
        self._receive()

    def measure(self, cells: Sequence[Cell]) -> Iterator[tuple[Cell, Outcome | ChildError]]:
        """As `map_isolated`, which takes over if the process is lost."""
        pending = list(cells)
        if self._child:
            self._requests.put(pending)
        while self._child and pending:
            yield pending.pop(0), self._receive()
        yield from map_isolated(partial(tuning.measure, self._name), pending, _PATIENCE_SECONDS)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
