"""Small results, and a stand-in for moe-run, to test with."""

from bench.results import VERSION


def write_moe_run(folder, script):
    """A shell script in the place of moe-run."""
    program = folder / "moe-run"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return program


def ok(us):
    return {"status": "ok", "us": us, "error": 3e-3}


def make_run(tokens, us, forced=None, passed=True):
    """A run in moe-run's report."""
    error = 3e-3 if passed else None
    return {
        "tokens": tokens,
        "forced": forced,
        "output_rms": 0.2,
        "kernels": [{"name": "gate_up", "us": us * 0.75}, {"name": "down", "us": us * 0.25}],
        "check": {"passed": passed, "error": error, "worst_token_error": error},
        "bench": {"median_us": us},
    }


def make_results(outcomes_by_tokens, format="bf16"):
    """One suite of one shape."""
    kind = {"format": format, "routing": "uniform"}
    cell = {"shape": "tiny", **kind, "active_experts": 2, "floor_us": 5.0, "turns": 1}
    names = (name for outcomes in outcomes_by_tokens.values() for name in outcomes)
    counts = list(outcomes_by_tokens)
    return {
        "version": VERSION,
        "date": "2026-01-01",
        "arguments": [],
        "device": "A <GPU>",
        "software": {"torch": "2.11.0"},
        "read_gbps": 3000.0,
        "matmul_tflops": 800.0,
        "contenders": list(dict.fromkeys(names)),
        "shapes": {"tiny": [64, 32, 8, 2]},
        "suites": [{"name": format, "shapes": ["tiny"], "tokens": counts, **kind}],
        "skew": {},
        "cells": [
            {**cell, "tokens": tokens, "contenders": outcomes}
            for tokens, outcomes in outcomes_by_tokens.items()
        ],
    }


def join(first, *others):
    """The results of one run of all their suites."""
    for other in others:
        first["suites"] += other["suites"]
        first["cells"] += other["cells"]
        first["contenders"] = list(dict.fromkeys(first["contenders"] + other["contenders"]))
    return first


def make_comparison():
    """A win, a loss, and a cell that was cut short."""
    wrong = {"status": "wrong", "us": 1.0, "error": 0.5, "reason": "relative error 5.0e-01"}
    return make_results(
        {
            1: {"ours": ok(10), "vllm": ok(20), "grouped_mm": ok(30)},
            16: {"ours": ok(125), "vllm": wrong, "grouped_mm": ok(100)},
            128: {"ours": ok(400)},
        }
    )


def name_wanted(patterns):
    """For each of a wheel's patterns, its prefix and a name that matches."""
    return [(prefix, rest.replace("[12]", "1").replace("*", "a")) for prefix, rest in patterns]
