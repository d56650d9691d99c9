"""The rules of measurement. Those for timing mirror lib/Execution/Bench.cpp."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median, median_high

from bench.formats import Format
from bench.results import Outcome
from bench.suites import Device, Job, Shape

#: Runs all of a cell's forwards once, and returns the microseconds that took.
Replay = Callable[[], float]

_FEWEST_REPLAYS = 5
_MOST_REPLAYS = 31
_BUDGET_US = 1e5
_SWEEP_ROUNDS = 3
_HOPELESS_FACTOR = 1.3
_SHORT_US = 1e4
_BF16_BITS = 16
_CAPPED_TURNS = 3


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


def count_flops(shape: Shape, tokens: int) -> int:
    return 2 * tokens * shape.top_k * shape.expert_parameters


def count_expert_bytes(shape: Shape, format: Format) -> float:
    """The values and the scales."""
    depth = format.find_block_depth(shape.hidden, shape.width)
    row_blocks = shape.expert_parameters / depth if depth else 2 * shape.width + shape.hidden
    scales = row_blocks / format.block_rows
    return shape.expert_parameters * format.value_bits / 8 + scales * format.scale_bytes


def _find_floors_us(
    job: Job, tokens: int, active_experts: float, read_gbps: float, matmul_tflops: float
) -> tuple[float, float]:
    """The times to move what must move, and to do the experts' arithmetic."""
    moved_bytes = active_experts * count_expert_bytes(job.shape, job.format)
    moved_bytes += 2 * tokens * job.shape.hidden * _BF16_BITS / 8
    tflops = matmul_tflops * _BF16_BITS / job.format.gemm_bits
    return moved_bytes / read_gbps / 1e3, count_flops(job.shape, tokens) / tflops / 1e6


def find_floor_us(
    job: Job, tokens: int, active_experts: float, read_gbps: float, matmul_tflops: float
) -> float:
    return max(_find_floors_us(job, tokens, active_experts, read_gbps, matmul_tflops))


def count_turns(
    job: Job, tokens: int, active_experts: float, read_gbps: float, matmul_tflops: float
) -> int:
    """Arithmetic holds a GPU at its power cap, where its clock varies from run to run."""
    memory, arithmetic = _find_floors_us(job, tokens, active_experts, read_gbps, matmul_tflops)
    return _CAPPED_TURNS if job.device == "cuda" and arithmetic > memory else 1


def join_turns(before: Sequence[Outcome], last: Outcome) -> Outcome:
    """The turn with the median time, with all turns' times. A turn that is not ok decides."""
    if not before or last["status"] != "ok":
        return last
    times = [turn["us"] for turn in (*before, last)]
    middle = (*before, last)[times.index(median_high(times))].copy()
    middle["turns_us"] = times
    return middle
