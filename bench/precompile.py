"""Fills Triton's on-disk cache with the peers' kernels, on all cores.

A dry run notes each kernel that would be compiled, and skips its launch. Forked workers then
compile them. They inherit the kernels' Python objects, some of which exist only in memory, and
never touch the GPU. A kernel that is missed here is compiled when it first runs.
"""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import triton

from bench import peers
from bench.suites import Job
from bench.workload import Workload

#: Each kernel's function, with the types and constants to compile it for.
_kernels: list[tuple[Any, str]] = []


def _run_dry(name: str, workload: Workload) -> None:
    peer = peers.load(name)(workload)
    for count in workload.job.tokens:
        batch = workload.cut_batch(count, 0)
        value = batch.tokens
        for variants in peer.make_stages([batch]).values():
            given = value
            for step in variants.values():
                # What a variant raises is reported when it is measured.
                with contextlib.suppress(Exception):
                    value = step(0, given)


def _collect(names: list[str], jobs: list[Job]) -> None:
    found = {}

    def note(key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        found[id(fn.jit_function), key] = (fn.jit_function, compile["specialization_data"])
        return True

    triton.knobs.runtime.jit_cache_hook = note
    for job in jobs:
        workload = Workload(job)
        for name in names:
            if name in job.format.peers:
                _run_dry(name, workload)
    triton.knobs.runtime.jit_cache_hook = None
    # Long sources take longest, so they go first.
    _kernels[:] = sorted(found.values(), key=lambda kernel: -len(kernel[0].src))


def _start_worker(device: int, target: Any) -> None:
    # moe-run is timed meanwhile, and must not wait for a core.
    os.nice(19)
    # The pool cannot end a worker that turns a signal into an exception, as its parent does.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    driver = triton.runtime.driver.active
    driver.get_current_device = lambda: device
    driver.get_current_target = lambda: target


def _compile(index: int) -> None:
    function, specialization = _kernels[index]
    with contextlib.suppress(Exception):
        kernel = function.preload(specialization)
        # The launcher is C, which is cached too.
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def precompile(names: list[str], jobs: list[Job]) -> Iterator[str]:
    """Yields a line when it has left the GPU, and another when it is done."""
    _collect(names, jobs)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    yield f"compiling {len(_kernels)} Triton kernels"
    # This hashes all of Triton, which the workers then need not do.
    triton.runtime.cache.triton_key()
    driver = triton.runtime.driver.active
    workers = ProcessPoolExecutor(
        len(os.sched_getaffinity(0)),
        multiprocessing.get_context("fork"),
        _start_worker,
        (driver.get_current_device(), driver.get_current_target()),
    )
    try:
        list(workers.map(_compile, range(len(_kernels))))
    finally:
        workers.shutdown(cancel_futures=True)
    yield "compiled"
