"""The JSON file of results, which docs/benchmark.md describes."""

import json
from pathlib import Path
from typing import Any, Literal, TypedDict

from bench.errors import BenchError
from bench.formats import BF16

VERSION = 1

Status = Literal["ok", "wrong", "unavailable", "failed"]


class _Outcome(TypedDict):
    status: Status


class Outcome(_Outcome, total=False):
    """One contender on one cell."""

    reason: str
    us: float
    error: float | None
    chosen: dict[str, str]
    sweep: dict[str, dict[str, float | str]]
    runs: list[dict[str, Any]]
    turns_us: list[float]


class Cell(TypedDict):
    shape: str
    format: str
    routing: str
    tokens: int
    active_experts: float
    floor_us: float
    turns: int
    contenders: dict[str, Outcome]


class SuiteEntry(TypedDict):
    name: str
    shapes: list[str]
    tokens: list[int]
    format: str
    routing: str


class Skew(TypedDict):
    """Each expert's share of all rows, from the expert that should be busiest down."""

    target: list[float]
    reached: list[float]


class Results(TypedDict):
    version: int
    date: str
    arguments: list[str]
    device: str
    software: dict[str, str]
    read_gbps: float
    matmul_tflops: float
    contenders: list[str]
    shapes: dict[str, list[int]]
    suites: list[SuiteEntry]
    skew: dict[str, Skew]
    cells: list[Cell]


def select_cells(results: Results, shape: str, format: str, routing: str) -> dict[int, Cell]:
    """The cells of a shape, by their number of tokens."""
    return {
        cell["tokens"]: cell
        for cell in results["cells"]
        if (cell["shape"], cell["format"], cell["routing"]) == (shape, format, routing)
    }


def select_suite(results: Results, suite: SuiteEntry) -> list[Cell]:
    """A suite's cells, with the shape varying slowest."""
    return [
        select_cells(results, shape, suite["format"], suite["routing"])[tokens]
        for shape in suite["shapes"]
        for tokens in suite["tokens"]
    ]


def save(results: Results, path: Path) -> None:
    """Replaces the file in one step, so a run that is killed leaves a whole one."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, indent=1, allow_nan=False) + "\n")
    partial.replace(path)


def load(path: Path) -> Results:
    try:
        results: Results = json.loads(path.read_bytes())
    except ValueError as error:
        raise BenchError(f"{path} is not JSON: {error}") from None
    if not isinstance(results, dict) or "cells" not in results:
        raise BenchError(f"{path} does not hold the benchmark's results")
    if results.get("version") != VERSION:
        raise BenchError(f"{path} has version {results.get('version')}; expected {VERSION}")
    for suite in results["suites"]:
        suite.setdefault("format", BF16.name)
    for cell in results["cells"]:
        cell.setdefault("format", BF16.name)
        cell.setdefault("turns", 1)
    return results
