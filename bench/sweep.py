"""Compares the cost model's choice with a sweep of forced schedules.

Each expert product is varied in turn while the other keeps the model's schedule. The sweep's best
time takes the largest gain of each, so noise can only count against the model.
"""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.moe_run import report_on_config
from bench.suites import Suite

_FIELDS = ("rows", "columns", "depth", "consumers", "teams", "blocks")
_FEW_ROWS = [
    (8, 64, 128, 1, 1, 1),
    (8, 64, 256, 1, 1, 1),
    (8, 128, 128, 1, 1, 1),
    (8, 128, 128, 2, 1, 1),
    (16, 64, 256, 2, 2, 1),
    (16, 128, 128, 2, 2, 1),
    (16, 256, 64, 2, 1, 1),
    (32, 128, 128, 2, 1, 1),
    (64, 64, 128, 2, 2, 1),
    (64, 256, 64, 2, 1, 1),
]
_MANY_ROWS = [
    (64, 128, 128, 2, 2, 1),
    (128, 128, 64, 2, 2, 1),
    (128, 256, 64, 2, 1, 1),
    (160, 256, 64, 2, 1, 1),
    (192, 128, 64, 2, 2, 1),
    (320, 128, 64, 2, 2, 2),
    (320, 256, 64, 2, 1, 2),
    (384, 256, 64, 2, 1, 2),
]
_FEW_TOKENS = 128
_PRODUCTS = ("gate_up", "down")


@dataclass(frozen=True)
class Cell:
    shape: str
    tokens: int
    chosen_us: float
    best_us: float
    #: For each product, the fastest forced fields; empty if none beats the model's.
    winners: list[str]


def _force(product: str, values: Sequence[int]) -> str:
    return " ".join(f"{product}.{f}={v}" for f, v in zip(_FIELDS, values, strict=True))


def list_arguments(counts: Sequence[int]) -> Iterator[list[str]]:
    """The options of each call of moe-run. The model's choice runs around each product's turn."""
    for candidates, is_few in ((_FEW_ROWS, True), (_MANY_ROWS, False)):
        own = [count for count in counts if (count <= _FEW_TOKENS) == is_few]
        schedules = [""]
        for product in _PRODUCTS:
            schedules += [*(_force(product, values) for values in candidates), ""]
        if own:
            yield ["--tokens", ",".join(map(str, own)), *(f"--schedule={s}" for s in schedules)]


def judge(shape: str, runs: Sequence[dict[str, Any]]) -> Cell:
    """Takes the runs of one token count, from moe-run's report."""
    chosen = statistics.median(run["bench"]["median_us"] for run in runs if not run["forced"])
    best, winners = chosen, []
    for product in _PRODUCTS:
        own = [run for run in runs if (run["forced"] or "").startswith(product)]
        time, forced = min((run["bench"]["median_us"], run["forced"]) for run in own)
        best -= max(chosen - time, 0)
        winners.append(forced.replace(f"{product}.", "") if time < chosen else "")
    return Cell(shape, runs[0]["tokens"], chosen, best, winners)


def render(cells: Sequence[Cell]) -> str:
    lines = [
        "| Shape | Tokens | Chosen, µs | Best, µs | Ratio | Faster `gate_up` | Faster `down` |",
        "|---|---|---|---|---|---|---|",
    ]
    for cell in cells:
        times = f"{cell.chosen_us:.1f} | {cell.best_us:.1f} | {cell.chosen_us / cell.best_us:.3f}"
        lines.append(f"| {cell.shape} | {cell.tokens} | {times} | {' | '.join(cell.winners)} |")
    mean = math.exp(statistics.fmean(math.log(cell.chosen_us / cell.best_us) for cell in cells))
    return "\n".join([*lines, "", f"Geometric mean: {mean:.3f}", ""])


def measure(moe_run: Path, suite: Suite, path: Path) -> list[Cell]:
    """Keeps moe-run's runs in `path`, by shape."""
    runs: dict[str, list[dict[str, Any]]] = {}
    for shape in suite.shapes:
        for arguments in list_arguments(suite.tokens):
            report = report_on_config(moe_run, shape.config(), ["--bench", "--quick", *arguments])
            runs.setdefault(shape.name, []).extend(report["runs"])
            path.write_text(json.dumps({"version": 1, "runs": runs}))
    return [
        judge(name, [run for run in own if run["tokens"] == count])
        for name, own in runs.items()
        for count in suite.tokens
    ]
