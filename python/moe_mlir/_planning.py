"""Asks `moe-run --explain` for its forecasts."""

import operator
import os
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from moe_mlir._compiler import run_driver
from moe_mlir._layer import PathLike

_MOST_CURVES = 5
_TOKENS = ",".join(str(2**power) for power in range(14))


class Curve(NamedTuple):
    name: str
    tokens: list[float]
    microseconds: list[float]


def forecast_best(config: str, ranks: int, flags: Sequence[PathLike]) -> list[Curve]:
    """From the fastest on. Of the dispatchers that move tokens, each `ep` keeps its best."""
    words = [os.fspath(flag) for flag in flags]
    if not any(word.partition("=")[0] == "--tokens" for word in words):
        words.append(f"--tokens={_TOKENS}")
    if operator.index(ranks) < 2:
        raise ValueError(f"expected at least 2 ranks, found {ranks}")
    report = run_driver(config, f"--ranks={ranks}", *words, "--explain", "--json")
    curves: list[tuple[tuple[int, bool], Curve]] = []
    for plan in report["plans"]:
        if plan["verdict"].startswith("rejected"):
            continue
        points = sorted(
            (f["tokens"] * f["fill"], f["modelled_total_us"]) for f in plan["forecasts"]
        )
        dispatcher = "mixed" if ", " in plan["dispatcher"] else plan["dispatcher"]
        name = f"ep={plan['ep']}, tp={plan['tp']}, {dispatcher}"
        curve = Curve(name, [point[0] for point in points], [point[1] for point in points])
        curves.append(((plan["ep"], dispatcher == "local"), curve))
    best: dict[tuple[int, bool], Curve] = {}
    for kind, curve in sorted(curves, key=lambda c: statistics.geometric_mean(c[1].microseconds)):
        best.setdefault(kind, curve)
    return list(best.values())[:_MOST_CURVES]
