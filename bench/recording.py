"""Records work so that it can be replayed and timed: on a GPU, as a CUDA graph."""

import ctypes
import os
import time
from collections.abc import Callable
from functools import cache

import torch

from bench.suites import Device

Work = Callable[[], torch.Tensor]


@cache
def _get_stream() -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream()


@cache
def _load_driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuGraphLaunch.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    return driver


def prepare_process(device: Device) -> None:
    """Comes before any other work of a process that records."""
    torch.set_grad_enabled(False)
    if device == "cuda":
        torch.cuda.set_stream(_get_stream())
    else:
        torch.set_num_threads(len(os.sched_getaffinity(0)))


class GpuRecording:
    def __init__(self, work: Work) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._start = torch.cuda.Event(enable_timing=True)
        self._stop = torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        self._graph.capture_begin()
        try:
            self.output = work()
        finally:
            self._graph.capture_end()
        self.output.fill_(torch.nan)
        torch.cuda.synchronize()

    def replay(self) -> float:
        # torch's own replay does more than launch, which would be on the peers' clock alone.
        launch, stream = _load_driver().cuGraphLaunch, _get_stream()
        graph, handle = self._graph.raw_cuda_graph_exec(), stream.cuda_stream
        self._start.record(stream)
        status = launch(graph, handle)
        self._stop.record(stream)
        self._stop.synchronize()
        if status != 0:
            raise RuntimeError(f"cuGraphLaunch returned {status}")
        return 1e3 * float(self._start.elapsed_time(self._stop))


class CpuRecording:
    def __init__(self, work: Work) -> None:
        self._work = work
        self.output = torch.empty(0)

    def replay(self) -> float:
        start = time.perf_counter()
        self.output = self._work()
        return 1e6 * (time.perf_counter() - start)


def record(device: Device, work: Work) -> GpuRecording | CpuRecording:
    """`work` must have run before, so that nothing is left to compile. A replay sets `output`."""
    return GpuRecording(work) if device == "cuda" else CpuRecording(work)
