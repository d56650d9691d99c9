"""Times `moe_mlir.Experts` on weights that it reads in place, against the same ones packed."""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch

import moe_mlir
from bench import method, reference
from bench.errors import BenchError
from bench.formats import BF16, FP8
from bench.options import Storage
from bench.progress import Progress
from bench.recording import prepare_process, record
from bench.suites import Device, Job, plan_jobs
from bench.tables import format_table, format_time
from bench.workload import Batch, Workload

_ROUNDS = 3
_GIB = 2**30

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Cell:
    shape: str
    tokens: int
    in_place_us: float
    packed_us: float

    @property
    def ratio(self) -> float:
        return self.in_place_us / self.packed_us


@dataclass(frozen=True)
class Packing:
    shape: str
    layers: int
    compile_seconds: float
    seconds: float
    layer_bytes: int
    #: The peak, beyond the layers themselves.
    extra_bytes: int


def _describe(workload: Workload) -> tuple[Tensors, moe_mlir.ExpertsConfig]:
    config = moe_mlir.ExpertsConfig(top_k=workload.shape.top_k)
    tensors = {"gate_up": workload.gate_up.values, "down": workload.down.values}
    if workload.format == BF16:
        return tensors, config
    tensors |= {"gate_up_scales": workload.gate_up.scales, "down_scales": workload.down.scales}
    depth = workload.block_depth or 0
    block = workload.format.block_rows, depth
    format = moe_mlir.Format(codec="e4m3", block=block, inputs="e4m3", input_group=depth)
    if workload.format != FP8:
        format = replace(format, codec="int8", inputs="int8")
    return tensors, replace(config, format=format)


def _compile_packed(tensors: Tensors, config: moe_mlir.ExpertsConfig) -> moe_mlir.Experts:
    """With as many bytes to read as in place."""
    options = moe_mlir.Options(compression="never")
    return moe_mlir.Experts(tensors, replace(config, packed=True), options=options)


def _run_forwards(
    experts: moe_mlir.Experts, tensors: Tensors, batches: list[Batch]
) -> torch.Tensor:
    for batch in batches:
        output = experts(batch.tokens, batch.experts, batch.weights, tensors=tensors)
    return output


def _measure_cell(
    workload: Workload, rivals: Sequence[tuple[moe_mlir.Experts, Tensors]], count: int
) -> Cell:
    batches = [replace(one, experts=one.experts.int()) for one in workload.cut_batches(count)]
    works = [partial(_run_forwards, experts, tensors, batches) for experts, tensors in rivals]
    for work in works:
        work()
    recordings = [record(workload.job.device, work) for work in works]
    # They take turns, so that a device that heats up slows them alike.
    rounds = [[method.time_replays(one.replay) for one in recordings] for _ in range(_ROUNDS)]
    sample = torch.arange(min(count, 64), device=workload.job.device)
    for (experts, _), recording in zip(rivals, recordings, strict=True):
        error = reference.find_error(workload, batches[-1], recording.output, sample)
        if error is None or error > workload.format.error_limit:
            storage = "packed" if experts.config.packed else "in place"
            raise BenchError(f"{workload.shape.name}, {storage}, is wrong at {count} tokens")
    in_place, packed = (median(times) / len(batches) for times in zip(*rounds, strict=True))
    return Cell(workload.shape.name, count, in_place, packed)


def _measure_job(job: Job, is_transposed: bool) -> Iterator[Cell]:
    workload = Workload(job)
    tensors, config = _describe(workload)
    if is_transposed:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    packing = _compile_packed(tensors, config)
    rivals = [
        (moe_mlir.Experts(tensors, config), tensors),
        (packing, {"packed": packing.pack(tensors)}),
    ]
    for count in job.tokens:
        yield _measure_cell(workload, rivals, count)


def _read_status(key: str) -> int:
    (kilobytes,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _watch_memory(device: Device) -> Callable[[], int]:
    """Gives a function for the peak since now, beyond what is in use now."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: int(torch.cuda.max_memory_allocated() - before)
    # This resets the peak of the resident set.
    Path("/proc/self/clear_refs").write_text("5")
    before = _read_status("VmRSS")
    return lambda: _read_status("VmHWM") - int(before)


def _read_clock(device: Device) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _measure_packing(job: Job, count: int) -> Packing:
    tensors, config = _describe(Workload(job))
    layers = [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count)]
    start = _read_clock(job.device)
    experts = _compile_packed(tensors, config)
    compile_seconds = _read_clock(job.device) - start
    find_peak = _watch_memory(job.device)
    start = _read_clock(job.device)
    for layer in range(count):
        layers[layer] = {"packed": experts.pack(layers[layer])}
    seconds = _read_clock(job.device) - start
    size = sum(tensor.nbytes for tensor in tensors.values())
    return Packing(job.shape.name, count, compile_seconds, seconds, size, find_peak())


def measure(command: Storage) -> tuple[list[Cell], Packing]:
    if command.suite.device == "cuda" and not torch.cuda.is_available():
        raise BenchError("torch finds no GPU; pass --suite cpu")
    prepare_process(command.suite.device)
    jobs = plan_jobs([command.suite])
    progress = Progress(1 + sum(len(job.tokens) for job in jobs))
    with progress.step(f"packing {command.layers} layers"):
        packing = _measure_packing(jobs[0], command.layers)
    cells: list[Cell] = []
    for job in jobs:
        torch.cuda.empty_cache()
        names = (f"{job.shape.name}, {count} tokens" for count in job.tokens)
        cells += progress.follow(names, _measure_job(job, command.is_transposed))
        results = {"packing": asdict(packing), "cells": [asdict(cell) for cell in cells]}
        settings = {"suite": command.suite.name, "transposed": command.is_transposed}
        command.json.write_text(json.dumps({"version": 1, **settings, **results}))
    return cells, packing


def render(cells: Sequence[Cell], packing: Packing) -> str:
    rows = [
        [c.shape, str(c.tokens), *map(format_time, (c.in_place_us, c.packed_us)), f"{c.ratio:.3f}"]
        for c in cells
    ]
    rows.append(["Geometric mean", "", "", "", f"{geometric_mean(c.ratio for c in cells):.3f}"])
    table = format_table(["Shape", "Tokens", "In place, µs", "Packed, µs", "Ratio"], rows)
    return (
        f"{table}\n\nPacking {packing.layers} layers of {packing.shape} took {packing.seconds:.2f} "
        f"s, after {packing.compile_seconds:.1f} s to compile. It needed "
        f"{packing.extra_bytes / _GIB:.2f} GiB more, or "
        f"{packing.extra_bytes / packing.layer_bytes:.2f} times one layer.\n"
    )
