"""Compares the cost model's choice with a sweep of forced schedules.

Each expert GEMM is varied in turn while the other keeps the model's schedule. The sweep's best
time takes the largest gain of each, so noise can only count against the model.
"""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.moe_run import report_on_config
from bench.progress import Progress
from bench.suites import Suite
from bench.tables import format_table


@dataclass(frozen=True)
class _Candidates:
    fields: tuple[str, ...]
    few_rows: list[tuple[int, ...]]
    many_rows: list[tuple[int, ...]]


_SM90 = _Candidates(
    ("tile_rows", "tile_columns", "tile_k", "consumers", "ping_pong", "cluster_size"),
    [
        (8, 64, 128, 1, 0, 1),
        (8, 64, 256, 1, 0, 1),
        (8, 128, 128, 1, 0, 1),
        (8, 128, 128, 2, 0, 1),
        (16, 64, 256, 2, 1, 1),
        (16, 128, 128, 2, 1, 1),
        (16, 256, 64, 2, 0, 1),
        (32, 128, 128, 2, 0, 1),
        (64, 64, 128, 2, 1, 1),
        (64, 256, 64, 2, 0, 1),
    ],
    [
        (64, 128, 128, 2, 1, 1),
        (128, 128, 64, 2, 1, 1),
        (128, 256, 64, 2, 0, 1),
        (160, 256, 64, 2, 0, 1),
        (192, 128, 64, 2, 1, 1),
        (320, 128, 64, 2, 1, 2),
        (320, 256, 64, 2, 0, 2),
        (384, 256, 64, 2, 0, 2),
    ],
)
#: These fit the least shared memory of any target.
_SM80 = _Candidates(
    ("tile_rows", "tile_columns", "tile_k", "warps", "warps_m", "occupancy"),
    [
        (8, 64, 64, 4, 1, 4),
        (8, 64, 128, 4, 1, 2),
        (8, 64, 256, 4, 1, 1),
        (8, 128, 128, 8, 1, 1),
        (16, 64, 128, 4, 1, 2),
        (16, 128, 64, 8, 1, 2),
        (16, 256, 64, 8, 1, 1),
        (32, 128, 64, 4, 1, 2),
        (64, 128, 64, 4, 1, 2),
        (64, 256, 64, 8, 1, 1),
    ],
    [
        (64, 128, 64, 4, 1, 2),
        (64, 256, 64, 8, 1, 1),
        (96, 256, 64, 8, 2, 1),
        (128, 128, 64, 8, 2, 1),
        (128, 128, 64, 4, 1, 1),
        (128, 256, 64, 8, 1, 1),
        (128, 256, 64, 8, 2, 1),
        (256, 128, 64, 8, 2, 1),
    ],
)
_FEW_TOKENS = 128
_GEMMS = ("gate_up", "down")


@dataclass(frozen=True)
class Cell:
    shape: str
    tokens: int
    chosen_us: float
    best_us: float
    #: For each GEMM, the fastest forced fields; empty if none beats the model's.
    winners: list[str]

    @property
    def ratio(self) -> float:
        return self.chosen_us / self.best_us


def _force(gemm: str, fields: Sequence[str], values: Sequence[int]) -> str:
    return " ".join(f"{gemm}.{f}={v}" for f, v in zip(fields, values, strict=True))


def list_calls(counts: Sequence[int], target: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each call's token counts and schedules. The model's choice runs around a GEMM's turn."""
    known = _SM80 if target else _SM90
    for candidates, is_few in ((known.few_rows, True), (known.many_rows, False)):
        own = [count for count in counts if (count <= _FEW_TOKENS) == is_few]
        schedules = [""]
        for gemm in _GEMMS:
            schedules += [*(_force(gemm, known.fields, values) for values in candidates), ""]
        if own:
            yield ",".join(map(str, own)), schedules


def judge(shape: str, runs: Sequence[dict[str, Any]]) -> Cell:
    """Takes the runs of one token count, from moe-run's report."""
    chosen = statistics.median(run["bench"]["median_us"] for run in runs if not run["forced"])
    best, winners = chosen, []
    for gemm in _GEMMS:
        own = [run for run in runs if (run["forced"] or "").startswith(gemm)]
        time, forced = min((run["bench"]["median_us"], run["forced"]) for run in own)
        best -= max(chosen - time, 0)
        winners.append(forced.replace(f"{gemm}.", "") if time < chosen else "")
    return Cell(shape, runs[0]["tokens"], chosen, best, winners)


def render(cells: Sequence[Cell]) -> str:
    heading = ["Shape", "Tokens", "Chosen, µs", "Best, µs", "Ratio"]
    heading += [f"Faster `{gemm}`" for gemm in _GEMMS]
    rows = []
    for cell in cells:
        figures = f"{cell.chosen_us:.1f}", f"{cell.best_us:.1f}", f"{cell.ratio:.3f}"
        rows.append([cell.shape, str(cell.tokens), *figures, *cell.winners])
    mean = statistics.geometric_mean(cell.ratio for cell in cells)
    return f"{format_table(heading, rows)}\n\nGeometric mean: {mean:.3f}\n"


def measure(moe_run: Path, suite: Suite, path: Path, target: str | None = None) -> list[Cell]:
    """Keeps moe-run's runs in `path`, by shape."""
    runs: dict[str, list[dict[str, Any]]] = {}
    calls = list(list_calls(suite.tokens, target))
    progress = Progress(len(suite.shapes) * len(calls))
    for shape in suite.shapes:
        for counts, schedules in calls:
            subject = f"{shape.name}, T = {counts}"
            options = ["--bench", "--quick", "--tokens", counts, "--compression", "never"]
            options += [f"--schedule={schedule}" for schedule in schedules]
            with progress.step(subject):
                report = report_on_config(
                    moe_run, shape.config(), options, subject, target or "cuda"
                )
            runs.setdefault(shape.name, []).extend(report["runs"])
            path.write_text(json.dumps({"version": 1, "runs": runs}))
    return [
        judge(name, [run for run in own if run["tokens"] == count])
        for name, own in runs.items()
        for count in suite.tokens
    ]
