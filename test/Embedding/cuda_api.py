"""The CUDA driver for ctypes, whether it is NVIDIA's or the simulator."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
is_simulated = hasattr(driver, "countGraphLaunches")
NON_BLOCKING = 1


def cuda(name, *args):
    assert getattr(driver, f"cu{name}")(*args) == 0, name


def make(name, *args):
    handle = c_void_p()
    cuda(name, byref(handle), *args)
    return handle


def start():
    """Makes the first GPU's primary context current, and returns it."""
    cuda("Init", 0)
    context = make("DevicePrimaryCtxRetain", 0)
    cuda("CtxSetCurrent", context)
    return context


def _split_gpu(count, multiprocessors):
    """Green contexts that share no multiprocessor, each with the number that it has got."""
    # A CUdevResource has 144 bytes, with the count of multiprocessors at byte 96.
    resource = ctypes.c_uint * 36
    whole, parts, made = resource(), (resource * count)(), ctypes.c_uint(count)
    of_multiprocessors = with_default_stream = 1
    cuda("DeviceGetDevResource", 0, whole, of_multiprocessors)
    cuda("DevSmResourceSplitByCount", parts, byref(made), whole, None, 0, multiprocessors)
    assert made.value == count
    for part in parts:
        description = make("DevResourceGenerateDesc", part, 1)
        yield make("GreenCtxCreate", description, 0, with_default_stream), part[24]


def make_green_context(multiprocessors=16):
    """Returns it, and how many multiprocessors it has got."""
    return next(_split_gpu(1, multiprocessors))


def make_green_contexts(count):
    return [green for green, _ in _split_gpu(count, 8)]


def count_work(context):
    """The kernels and messages that the simulator has run in it."""
    return driver.countWorks(context)


def capture(stream, function, *args):
    """An executable graph of what the function enqueues."""
    graph = c_void_p()
    cuda("StreamBeginCapture_v2", stream, 0)
    function(*args)
    cuda("StreamEndCapture", stream, byref(graph))
    executable = make("GraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    cuda("GraphDestroy", graph)
    return executable


def allocate(count):
    return make("MemAlloc_v2", c_size_t(max(count, 1)))


def upload(memory, array):
    cuda("MemcpyHtoD_v2", memory, array.tobytes(), c_size_t(array.nbytes))


def download(memory, like):
    array = np.empty_like(like)
    cuda("MemcpyDtoH_v2", c_void_p(array.ctypes.data), memory, c_size_t(array.nbytes))
    return array.astype(np.float32)
