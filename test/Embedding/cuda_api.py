"""The CUDA driver for ctypes, whether it is NVIDIA's or the simulator."""

from ctypes import c_size_t, c_void_p

import numpy as np

from bench.driver import (  # noqa: F401
    NON_BLOCKING,
    allocate,
    capture,
    cuda,
    driver,
    make,
    split_gpu,
    start,
)

is_simulated = hasattr(driver, "countGraphLaunches")


def make_green_context(multiprocessors=16):
    """Returns it, and how many multiprocessors it has got."""
    return next(split_gpu(1, multiprocessors))


def count_work(context):
    """The kernels and messages that the simulator has run in it."""
    return driver.countWorks(context)


def upload(memory, array):
    cuda("MemcpyHtoD_v2", memory, array.tobytes(), c_size_t(array.nbytes))


def download(memory, like):
    array = np.empty_like(like)
    cuda("MemcpyDtoH_v2", c_void_p(array.ctypes.data), memory, c_size_t(array.nbytes))
    return array.astype(np.float32)
