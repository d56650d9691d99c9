"""Ratios between contenders. Only a time whose output passed its check counts."""

from statistics import geometric_mean
from typing import NamedTuple

from bench import method
from bench.formats import FORMATS
from bench.results import Cell, Results, select_cells
from bench.suites import OURS, OWN, Shape


class Summary(NamedTuple):
    mean: float
    lowest: float
    worst: Cell
    losing: int
    compared: int


def get_time(cell: Cell, contender: str) -> float | None:
    outcome = cell["contenders"].get(contender)
    return outcome["us"] if outcome and outcome["status"] == "ok" else None


def find_fastest_peer(cell: Cell) -> str | None:
    peers = (name for name in cell["contenders"] if name not in OWN)
    times = {name: time for name in peers if (time := get_time(cell, name))}
    return min(times, key=times.__getitem__, default=None)


def find_ratio(cell: Cell, own: str = OURS) -> float | None:
    """The fastest peer's time over ours."""
    peer = find_fastest_peer(cell)
    theirs = get_time(cell, peer) if peer else None
    ours = get_time(cell, own)
    return theirs / ours if theirs and ours else None


def find_tflops(results: Results, cell: Cell) -> float | None:
    """The experts' arithmetic over our whole layer's time."""
    time, shape = get_time(cell, OURS), Shape(cell["shape"], *results["shapes"][cell["shape"]])
    return method.count_flops(shape, cell["tokens"]) / time / 1e6 if time else None


def find_baseline_ratio(results: Results, cell: Cell) -> float | None:
    """Our time over our time in the format's baseline, if the run has both."""
    baseline = FORMATS[cell["format"]].baseline
    if baseline is None:
        return None
    twin = select_cells(results, cell["shape"], baseline, cell["routing"]).get(cell["tokens"])
    time, twin_time = get_time(cell, OURS), twin and get_time(twin, OURS)
    return time / twin_time if time and twin_time else None


def summarize(cells: list[Cell], own: str = OURS) -> Summary | None:
    pairs = [(ratio, cell) for cell in cells if (ratio := find_ratio(cell, own))]
    if not pairs:
        return None
    ratios = [ratio for ratio, _ in pairs]
    lowest, worst = min(pairs, key=lambda pair: pair[0])
    losing = sum(ratio < 1 for ratio in ratios)
    return Summary(geometric_mean(ratios), lowest, worst, losing, len(ratios))
