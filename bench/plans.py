"""Compares the planner's forecasts with one rank's share of each plan, run alone."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.moe_run import report_on_config
from bench.suites import Shape

_RANKS = 8
_MODELS: dict[str, dict[str, object]] = {
    "mixtral-8x7b": {"model_type": "mixtral", "dtype": "bfloat16"},
    "qwen3-235b": Shape("qwen3-235b", 4096, 1536, 128, 8).config(),
    "deepseek-v3": {"model_type": "deepseek_v3", "dtype": "bfloat16"},
}
_DISPATCHERS = ("local", "all-gather", "all-to-all", "low-latency")
#: Of all ranks together.
_TOKENS = "8,256,4096"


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


def list_plans() -> Iterator[tuple[str, dict[str, object], list[str]]]:
    """Each model's name and configuration, with the options of each candidate."""
    for name, config in _MODELS.items():
        for ep in (ep for ep in range(_RANKS, 0, -1) if _RANKS % ep == 0):
            for dispatcher in _DISPATCHERS:
                options = ["--ranks", str(_RANKS), "--parallel", f"tp={_RANKS // ep},ep={ep}"]
                yield name, config, [*options, "--dispatcher", dispatcher, "--tokens", _TOKENS]


def measure(moe_run: Path, path: Path) -> list[Cell]:
    cells: list[Cell] = []
    for name, config, options in list_plans():
        report = report_on_config(moe_run, config, [*options, "--solo", "--bench", "--quick"])
        sharding = "ep={ep}, tp={tp}".format(**report["sharding"])
        for run in report["runs"]:
            forecast, traffic = run["forecast"], run["traffic"]
            times = forecast["compute_us"], run["bench"]["median_us"]
            predicted = forecast["fixed_bytes"] + traffic["rows"] * forecast["row_bytes"]
            plan = name, sharding, run["dispatcher"], run["tokens"]
            cells.append(Cell(*plan, *times, predicted, traffic["bytes"]))
        path.write_text(json.dumps({"version": 1, "cells": [asdict(cell) for cell in cells]}))
    return cells


def render(cells: Sequence[Cell]) -> str:
    lines = [
        "| Model | Forwards | Median error | Largest error | Equal bytes |",
        "|---|---|---|---|---|",
    ]
    groups = {name: [cell for cell in cells if cell.model == name] for name in _MODELS}
    for name, own in (groups | {"All": list(cells)}).items():
        if errors := [cell.error for cell in own]:
            equal = sum(cell.predicted_bytes == cell.counted_bytes for cell in own)
            figures = f"{statistics.median(errors):.1%} | {max(errors):.1%} | {equal}"
            lines.append(f"| {name} | {len(own)} | {figures} |")
    return "\n".join([*lines, ""])
