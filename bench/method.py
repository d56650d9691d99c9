"""The rules of measurement. Those for timing mirror tools/moe-run/Bench.cpp."""

from collections.abc import Callable, Mapping
from statistics import median, median_high

from bench.suites import Device, Shape

#: Runs all of a cell's forwards once, and returns the microseconds that took.
Replay = Callable[[], float]

ERROR_LIMIT = 1.5e-2

_FEWEST_REPLAYS = 5
_MOST_REPLAYS = 31
_BUDGET_US = 1e5
_SWEEP_ROUNDS = 3
_HOPELESS_FACTOR = 1.3
_SHORT_US = 1e4
_ELEMENT_BYTES = 2


def count_forwards(device: Device, tokens: int) -> int:
    if device == "cpu":
        return max(1, 16 // tokens)
    return 16 if tokens <= 256 else 4


def time_replays(replay: Replay) -> float:
    """The median replay, after one to warm up."""
    replay()
    times: list[float] = []
    while len(times) < _FEWEST_REPLAYS or (len(times) < _MOST_REPLAYS and sum(times) < _BUDGET_US):
        times.append(replay())
    return median_high(times)


def _glance(replay: Replay) -> float:
    """A graph's first launch costs extra, which matters only if it is short."""
    time = replay()
    return min(time, replay()) if time < _SHORT_US else time


def sweep(replays: Mapping[str, Replay]) -> dict[str, float]:
    """Times rivals roughly. They take turns, so that a device that heats up slows them alike."""
    first = {name: _glance(replay) for name, replay in replays.items()}
    limit = _HOPELESS_FACTOR * min(first.values())
    close: dict[str, list[float]] = {name: [] for name, time in first.items() if time <= limit}
    for _ in range(_SWEEP_ROUNDS):
        for name, times in close.items():
            times.append(replays[name]())
    return first | {name: median(times) for name, times in close.items()}


def find_floor_us(
    shape: Shape, tokens: int, active_experts: float, read_gbps: float, matmul_tflops: float
) -> float:
    """The longer of the times to move what must move, and to do the experts' arithmetic."""
    elements = active_experts * shape.expert_parameters + 2 * tokens * shape.hidden
    flops = 2 * tokens * shape.top_k * shape.expert_parameters
    return max(elements * _ELEMENT_BYTES / read_gbps / 1e3, flops / matmul_tflops / 1e6)
