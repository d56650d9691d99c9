"""Compares the planner's forecasts with the ranks' shares of each plan, each run alone."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.moe_run import report_on_config
from bench.progress import Progress
from bench.suites import Shape
from bench.tables import format_table

_RANKS = 8
_MODELS: dict[str, dict[str, object]] = {
    "mixtral-8x7b": {"model_type": "mixtral", "dtype": "bfloat16"},
    "qwen3-235b": Shape("qwen3-235b", 4096, 1536, 128, 8).config(),
    "deepseek-v3": {"model_type": "deepseek_v3", "dtype": "bfloat16"},
}
DISPATCHERS = ("local", "all-gather", "all-to-all", "low-latency")
#: The tokens are those of all ranks together.
_TOKENS = "1,8,256,4096"


@dataclass(frozen=True)
class Cell:
    model: str
    sharding: str
    dispatcher: str
    tokens: int
    predicted_us: float
    measured_us: float
    #: The forecast's, for the rows that the routing really sent.
    predicted_bytes: float
    counted_bytes: float

    @property
    def error(self) -> float:
        return abs(self.predicted_us / self.measured_us - 1)


def list_plans(dispatchers: Sequence[str] = DISPATCHERS) -> Iterator[tuple[str, str, str]]:
    """Each model's name, with each sharding and dispatcher."""
    for name in _MODELS:
        for ep in (ep for ep in range(_RANKS, 0, -1) if _RANKS % ep == 0):
            for dispatcher in dispatchers:
                yield name, f"tp={_RANKS // ep},ep={ep}", dispatcher


def list_options(parallel: str, dispatcher: str) -> list[str]:
    options = ["--ranks", str(_RANKS), "--parallel", parallel, "--dispatcher", dispatcher]
    # The forecasts are for plain weights.
    options += ["--tokens", _TOKENS, "--time-ranks", "--quick", "--compression", "never"]
    # That reduction would be NCCL's alone, which is not timed and is slow on a shared GPU.
    return options + ["--no-reduce"] * (dispatcher == "local")


def measure(moe_run: Path, path: Path, dispatchers: Sequence[str] = DISPATCHERS) -> list[Cell]:
    cells: list[Cell] = []
    plans = list(list_plans(dispatchers))
    progress = Progress(len(plans))
    for name, parallel, dispatcher in plans:
        subject = f"{name}, {parallel}, {dispatcher}"
        options = list_options(parallel, dispatcher)
        with progress.step(subject):
            report = report_on_config(moe_run, _MODELS[name], options, subject)
        sharding = "ep={ep}, tp={tp}".format(**report["sharding"])
        for run in report["runs"]:
            forecast, traffic = run["forecast"], run["traffic"]
            times = forecast["compute_us"], run["rank_times"]["slowest_us"]
            predicted = forecast["fixed_bytes"] + traffic["rows"] * forecast["row_bytes"]
            plan = name, sharding, run["dispatcher"], run["tokens"]
            cells.append(Cell(*plan, *times, predicted, traffic["bytes"]))
        path.write_text(json.dumps({"version": 1, "cells": [asdict(cell) for cell in cells]}))
    return cells


def render(cells: Sequence[Cell]) -> str:
    heading = ["Model", "Forwards", "Median error", "Largest error", "Equal bytes"]
    rows = []
    groups = {name: [cell for cell in cells if cell.model == name] for name in _MODELS}
    for name, own in (groups | {"All": list(cells)}).items():
        if errors := [cell.error for cell in own]:
            equal = sum(cell.predicted_bytes == cell.counted_bytes for cell in own)
            figures = f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"
            rows.append([name, str(len(own)), *figures, str(equal)])
    return format_table(heading, rows) + "\n"


def render_losses(cells: Sequence[Cell]) -> str:
    """How much slower than the best sharding the one with the best forecast is."""
    rivals: dict[tuple[str, str, int], list[Cell]] = defaultdict(list)
    for cell in cells:
        rivals[cell.model, cell.dispatcher, cell.tokens].append(cell)
    losses: dict[str, list[float]] = defaultdict(list)
    for (name, _, _), own in rivals.items():
        chosen = min(own, key=lambda cell: cell.predicted_us)
        losses[name].append(chosen.measured_us / min(cell.measured_us for cell in own) - 1)
    rows = [
        [name, str(len(own)), f"{statistics.median(own):.1%}", f"{max(own):.1%}"]
        for name, own in losses.items()
    ]
    return format_table(["Model", "Choices", "Median loss", "Largest loss"], rows) + "\n"
