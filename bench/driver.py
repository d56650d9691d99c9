"""The CUDA driver for ctypes, for what torch does not offer: green contexts that share nothing."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_void_p

from bench.errors import BenchError

driver = ctypes.CDLL("libcuda.so.1")
NON_BLOCKING = 1


def cuda(name: str, *arguments: object) -> None:
    if status := getattr(driver, f"cu{name}")(*arguments):
        raise BenchError(f"cu{name} failed with status {status}")


def make(name: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    cuda(name, byref(handle), *arguments)
    return handle


def start() -> c_void_p:
    """Makes the first GPU's primary context current, and returns it."""
    cuda("Init", 0)
    context = make("DevicePrimaryCtxRetain", 0)
    cuda("CtxSetCurrent", context)
    return context


def split_gpu(count: int, multiprocessors: int) -> Iterator[tuple[c_void_p, int]]:
    """Green contexts that share no multiprocessor, each with the number that it has got."""
    # A CUdevResource has 144 bytes, with the count of multiprocessors at byte 96.
    resource = ctypes.c_uint * 36
    whole, parts, made = resource(), (resource * count)(), ctypes.c_uint(count)
    of_multiprocessors = with_default_stream = 1
    cuda("DeviceGetDevResource", 0, whole, of_multiprocessors)
    cuda("DevSmResourceSplitByCount", parts, byref(made), whole, None, 0, multiprocessors)
    if made.value != count:
        raise BenchError(f"the GPU has no room for {count} contexts of {multiprocessors} SMs")
    for part in parts:
        description = make("DevResourceGenerateDesc", part, 1)
        yield make("GreenCtxCreate", description, 0, with_default_stream), part[24]


def capture(stream: c_void_p, function: Callable[..., object], *arguments: object) -> c_void_p:
    """An executable graph of what the function enqueues."""
    graph = c_void_p()
    cuda("StreamBeginCapture_v2", stream, 0)
    function(*arguments)
    cuda("StreamEndCapture", stream, byref(graph))
    executable = make("GraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    cuda("GraphDestroy", graph)
    return executable


def allocate(count: int) -> c_void_p:
    return make("MemAlloc_v2", c_size_t(max(count, 1)))
