"""No option is ignored, and what goes to standard error suits where that leads."""

import contextlib
import os
import pty
import re
import subprocess

import numpy as np
import pytest

from harness import EXAMPLE, FIXTURES, Shape, write_layer

MODEL = FIXTURES / "mixtral/model"


@pytest.mark.parametrize(
    ("mode", "option"),
    [
        ("--emit moe", "--ranks 4"),
        ("--emit moe", "--schedule tile_rows=8"),
        ("--emit moe", "--tokens 3"),
        ("--emit sharded", "--schedule tile_rows=8"),
        ("--emit tile", "--check"),
        ("--ranks 2 --explain", "--schedule tile_rows=8"),
        ("--ranks 2 --explain --target cpu", "--instructions avx2"),
        ("--balance loads.json -o placement.json", "--tokens 4"),
        ("--balance loads.json -o placement.json", "--emit tile"),
        ("--balance loads.json -o placement.json", "--outputs topk_ids"),
        ("--target reference", "--chunk-tokens 3"),
        ("--target reference", "--separate-shared"),
        ("--target reference", "--emit moe"),
    ],
)
def test_option_without_effect(moe_run, mode, option):
    message = moe_run.refuse(EXAMPLE, *mode.split(), *option.split())
    assert f"takes no {option.split()[0]}" in message


@pytest.mark.parametrize("option", ["--input", "--output", "--routing", "--record-loads"])
def test_empty_path(cpu, option):
    assert f"{option} is empty" in cpu.refuse(EXAMPLE, option, "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--dtype fp16", "expected one of bf16, f16, f32, got 'fp16'"),
        (
            "--target gpu",
            "expected one of auto, cpu, cuda, sm_90a, sm_120, sm_100, sm_89",
        ),
        (f"--tokens {2**63 - 1}", "counts from 0 to 2147483647"),
        ("--emit tile --tokens 100 --max-tokens 10", "--max-tokens is 10"),
        ("--ranks 2 --explain --tokens 100 --max-tokens 10", "--max-tokens is 10"),
        ("--target reference --tokens 100 --max-tokens 10", "--max-tokens is 10"),
        ("--balance loads.json -o -", "-o with a file"),
    ],
)
def test_unusable_value(moe_run, options, cause):
    assert cause in moe_run.refuse(EXAMPLE, *options.split())


def test_token_limit_is_for_each_rank(cpu):
    split = ["--ranks", 2, "--token-layout", "split", "--max-tokens", 4]
    cpu.check(MODEL, [8], *split)
    assert "5 tokens on a rank" in cpu.refuse(MODEL, *split, "--tokens", 9)


def test_two_results_in_one_file(cpu, tmp_path):
    paths = ["--output", tmp_path / "y.safetensors", "--record-routing"]
    assert "two results" in cpu.refuse(MODEL, *paths, f"{tmp_path}/./y.safetensors")


def test_unwritable_record_is_refused_before_the_run(cpu, tmp_path):
    result = cpu(MODEL, "--record-loads", tmp_path / "nowhere/loads.json", status=1)
    assert "nowhere" in result.stderr
    assert result.stdout == ""


def test_npy_file_serves_no_second_input(cpu, tmp_path):
    body = "%y = moe.map (%a = %x, %b = %z) : !tokens, !tokens -> !tokens { moe.yield %b }"
    model, *_ = write_layer(tmp_path, body, {}, types={"tokens": "tensor<?x8xf32>"}, dtype="f32")
    second = '%x: !tokens, %z: !tokens {moe.name = "z"}'
    model.write_text(model.read_text().replace("%x: !tokens", second))
    np.save(tmp_path / "x.npy", np.ones((3, 8), np.float32))
    assert ".safetensors" in cpu.refuse(model, "--input", tmp_path / "x.npy")


def test_check_of_nothing_fails(cpu, tmp_path):
    np.save(tmp_path / "x.npy", np.full((3, 64), np.nan, np.float32))
    config = Shape(64, 32, 4, 2).write_config(tmp_path)
    assert "nothing to compare" in cpu.refuse(config, "--input", tmp_path / "x.npy", "--check")


def test_later_rank_says_that_it_emits_nothing(moe_run):
    moe_run.environment = {**os.environ, "RANK": "1", "WORLD_SIZE": "2"}
    result = moe_run(EXAMPLE, "--emit", "moe")
    assert result.stdout == ""
    assert "only rank 0 writes" in result.stderr


def test_auto_says_why_it_passes_a_gpu_by(moe_run, tmp_path):
    """Any library will do for a driver that is too old."""
    with open("/proc/self/maps") as maps:
        (tmp_path / "libcuda.so.1").symlink_to(re.search(r"/\S+/libm[.-]\S*so\S*", maps.read())[0])
    moe_run.environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    assert "using the CPU: an NVIDIA library is too old" in moe_run(MODEL).stderr


def test_progress_shows_only_on_a_terminal(cpu):
    options = [MODEL, "--tokens", 3, "--check", "--bench", "--quick"]
    assert cpu(*options).stderr == ""

    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(
        cpu.command(*options), stdout=subprocess.DEVNULL, stderr=theirs
    ) as process:
        os.close(theirs)
        # Reading fails once the other end is closed.
        with contextlib.suppress(OSError):
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    assert process.returncode == 0
    steps = (
        rb"compiling.*loading the weights\.\.\. \d+%.*timing.*checking a batch of 3\.\.\.\r +\r$"
    )
    assert re.search(steps, shown), shown


@pytest.mark.parametrize("args", [("absent.mlir", "--layer", 1), ("absent", "--weights", "other")])
def test_missing_model_is_named_before_the_flags_that_do_not_suit_it(cpu, args):
    assert f"cannot open {args[0]}" in cpu.refuse(*args)
