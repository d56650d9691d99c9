"""`python3 -m bench` from outside, as far as it goes without torch."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench import options, results, tables
from bench.suites import Shape
from samples import make_comparison, write_moe_run


def bench(*arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    root = Path(__file__).resolve().parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)


def test_default_is_the_grid_with_everyone():
    run = options.parse([])
    assert [(len(suite.shapes), len(suite.tokens)) for suite in run.suites] == [(5, 5)]
    assert run.contenders == [
        "ours",
        "ours-plain",
        "vllm",
        "triton_kernels",
        "grouped_mm",
        "deep_gemm",
        "flashinfer",
    ]


@pytest.mark.parametrize(
    ("suites", "peers"),
    [
        ("fp8 int8", ["vllm", "deep_gemm", "humming"]),
        ("mxfp4", ["triton_kernels", "humming"]),
        ("int8 w4a16", ["humming"]),
        ("int8", []),
    ],
)
def test_peers_are_those_of_the_formats(suites, peers):
    run = options.parse([f"--suite={name}" for name in suites.split()])
    assert run.contenders == ["ours", *peers]


def test_a_target_keeps_the_peers_that_can_be_held_to_its_instructions():
    run = options.parse(["--target", "sm_89"])
    assert (run.target, run.contenders) == ("sm_89", ["ours", "ours-plain", "vllm"])


def test_options_replace_a_suites_shapes_and_tokens():
    own = ["--suite", "skew", "--shape", "64,32,8,2", "--tokens", "9,3,9"]
    run = options.parse([*own, "--", "--schedule", "tile_rows=8"])
    (suite,) = run.suites
    assert suite.shapes == (Shape("64,32,8,2", 64, 32, 8, 2),)
    assert (suite.tokens, suite.routing) == ((3, 9), "zipf")
    assert run.moe_run_arguments == ["--schedule", "tile_rows=8"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape llama", "expected H,I,E,k or one of qwen3-30b"),
        ("--shape 64,32,4,5", "expected k (5) to be at most E (4)"),
        ("--shape 64,0,4,2", "expected positive integers"),
        ("--tokens 1,,2", "expected positive integers"),
        ("--contenders ours,cutlass", "not 'cutlass'"),
        ("--suite cpu --contenders vllm", "among ours, transformers"),
        ("--suite cpu --suite grid", "cannot share a run"),
        ("--suite int8 --contenders vllm", "among ours, not 'vllm'"),
        ("--suite fp8 --shape gpt-oss-20b", "I (2880) to be multiples of 128 for fp8"),
        ("--suite w4a16 --shape 64,48,4,2", "I (48) to be multiples of 32 for w4a16"),
        ("-- --tokens=4", "cannot pass --tokens=4"),
        ("--contenders vllm -- --batch-invariant", "ours is not among the contenders"),
        ("--moe-run no/such/program", "is not a program"),
        ("sweep --moe-run no/such/program", "is not a program"),
        ("plans --moe-run no/such/program", "is not a program"),
        ("report no/such.json", "No such file"),
    ],
)
def test_bad_arguments(arguments, message):
    result = bench(*arguments.split())
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("command", "subject"),
    [("sweep", "qwen3-30b, T = 1,16,128"), ("plans", "mixtral-8x7b, tp=1,ep=8, local")],
)
def test_failure_of_moe_run_is_one_short_line(tmp_path, command, subject):
    messages = "moe-run: note: using random weights\nmoe-run: error: no GPU"
    program = write_moe_run(tmp_path, f"echo '{messages}' >&2; exit 1")
    result = bench(command, "--moe-run", program, "--json", tmp_path / "run.json")
    assert result.returncode == 1
    assert result.stderr == f"bench: error: moe-run failed on {subject}: no GPU\n"


def test_report_renders_saved_results(tmp_path):
    results.save(make_comparison(), tmp_path / "run.json")
    result = bench("report", tmp_path / "run.json", "--chart", tmp_path / "chart.svg")
    assert (result.returncode, result.stdout) == (0, tables.render(make_comparison()))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chart.svg", "run.json"]


def test_results_without_formats_are_bf16(tmp_path):
    saved = make_comparison()
    for entry in saved["suites"] + saved["cells"]:
        del entry["format"]
        entry.pop("turns", None)
    results.save(saved, tmp_path / "run.json")
    assert results.load(tmp_path / "run.json") == make_comparison()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ('{"version": 1, "runs": []}', "does not hold the benchmark's results"),
        ('{"version": 99, "cells": []}', "has version 99; expected 1"),
    ],
)
def test_report_refuses_other_files(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    result = bench("report", tmp_path / "run.json")
    assert result.returncode == 1
    assert message in result.stderr
