"""Everything in the results that does not depend on a contender."""

import datetime
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from statistics import mean

import torch

from bench import ceilings, method, needs, zipf
from bench.errors import BenchError
from bench.options import Run
from bench.recording import prepare_process
from bench.results import VERSION, Cell, Results, Skew
from bench.suites import OWN, Device, Job
from bench.workload import Workload


def _name_device(device: Device) -> str:
    if device == "cuda":
        return str(torch.cuda.get_device_name())
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()} ({len(os.sched_getaffinity(0))} threads)"


def _list_software(run: Run, device: Device) -> dict[str, str]:
    software = {"torch": str(torch.__version__)}
    if set(run.contenders) - set(OWN):
        package = "triton" if device == "cuda" else "transformers"
        software[package] = importlib.metadata.version(package)
    return software | needs.list_versions(run.contenders)


def _measure_skew(workload: Workload) -> Skew:
    rows = workload.route(workload.pool).count_rows()[workload.ranking]
    target = zipf.find_shares(workload.shape.experts, workload.shape.top_k)
    return {"target": target, "reached": (rows / rows.sum()).tolist()}


def _make_cell(results: Results, workload: Workload, count: int) -> Cell:
    active = mean(len(batch.experts.unique()) for batch in workload.cut_batches(count))
    rates = results["read_gbps"], results["matmul_tflops"]
    return {
        "shape": workload.shape.name,
        "format": workload.format.name,
        "routing": workload.job.routing,
        "tokens": count,
        "active_experts": active,
        "floor_us": method.find_floor_us(workload.job, count, active, *rates),
        "turns": method.count_turns(workload.job, count, active, *rates),
        "contenders": {},
    }


def survey(run: Run, jobs: list[Job]) -> Results:
    device = jobs[0].device
    if device == "cuda" and not torch.cuda.is_available():
        raise BenchError("torch finds no GPU; only `--suite cpu` runs without one")
    prepare_process(device)
    results: Results = {
        "version": VERSION,
        "date": datetime.date.today().isoformat(),
        "arguments": run.arguments,
        "device": _name_device(device) + (f", as {run.target}" if run.target else ""),
        "software": _list_software(run, device),
        "read_gbps": ceilings.measure_read_gbps(device),
        "matmul_tflops": ceilings.measure_matmul_tflops(device),
        "contenders": run.contenders,
        "shapes": {},
        "suites": [
            {
                "name": suite.name,
                "shapes": [shape.name for shape in suite.shapes],
                "tokens": list(suite.tokens),
                "format": suite.format.name,
                "routing": suite.routing,
            }
            for suite in run.suites
        ],
        "skew": {},
        "cells": [],
    }
    for job in jobs:
        shape, workload = job.shape, Workload(job)
        results["shapes"][shape.name] = [shape.hidden, shape.width, shape.experts, shape.top_k]
        if job.routing == "zipf":
            results["skew"][shape.name] = _measure_skew(workload)
        results["cells"] += [_make_cell(results, workload, count) for count in job.tokens]
    return results
