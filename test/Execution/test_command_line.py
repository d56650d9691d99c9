"""Defaults, file formats, reports and refusals."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import DTYPES, EXAMPLE, FIXTURES, LIMITS, Case, Shape, assert_close

SMALL = Shape(64, 32, 4, 2)


@pytest.fixture
def case(tmp_path):
    """A copy, free to damage. H is 72, and of three layers only layer 1 has experts."""
    return Case(shutil.copytree(FIXTURES / "qwen3_moe", tmp_path / "a folder with spaces"))


def edit_config(case, **changes):
    path = case.model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_example(run):
    report = run.report(EXAMPLE, "--tokens", 3, "--check")
    assert report["runs"][0]["check"]["passed"]


def test_defaults_to_the_first_layer_with_experts(moe_run, case):
    output = moe_run.output(case.model, "--input", case.input_file)
    assert_close(output, case.expected, LIMITS["bf16"])


@pytest.mark.parametrize(
    ("name", "dtype"), [("qwen3_moe", "bf16"), ("qwen3_moe-f16", "f16"), ("qwen3_moe-f32", "f32")]
)
def test_defaults_to_the_type_of_the_checkpoint(cpu, name, dtype):
    assert cpu.output(*Case(FIXTURES / name).args).dtype == DTYPES[dtype]


def test_batch_and_sequence_dimensions_are_kept(cpu, case):
    output = cpu.apply(case.input[:42].reshape(6, 7, -1), case.model)
    assert_close(output, case.expected[:42].reshape(6, 7, -1), LIMITS["bf16"])


def test_no_tokens(run, case):
    assert run.apply(case.input[:0], case.model).shape == (0, 72)


@pytest.mark.parametrize(
    ("stored", "dtype", "shape"),
    [
        (np.float16, "bf16", (42, 72)),
        (np.float32, "f16", (2, 21, 72)),
        (np.float64, "f32", (42, 72)),
    ],
)
def test_npy_files(cpu, case, tmp_path, stored, dtype, shape):
    source, result = tmp_path / "in.npy", tmp_path / "out.npy"
    np.save(source, case.input[:42].reshape(shape).astype(stored))
    cpu(case.model, "--dtype", dtype, "--input", source, "--output", result)
    assert_close(np.load(result), case.expected[:42].reshape(shape), LIMITS[dtype])


def test_emitted_layer_runs_with_the_checkpoint_as_weights(cpu, tmp_path):
    case, layer = Case(FIXTURES / "deepseek_v3"), tmp_path / "layer.mlir"
    cpu(case.model, "--emit", "moe", "-o", layer)
    output = cpu.output(layer, "--weights", case.model, "--input", case.input_file)
    assert_close(output, case.expected, LIMITS["bf16"])


def test_lone_config_says_that_weights_are_random(cpu, tmp_path):
    assert "random weights" in cpu(SMALL.write_config(tmp_path)).stderr


def test_seed_decides_the_random_values(cpu, tmp_path):
    config = SMALL.write_config(tmp_path)
    first, other, again = (cpu.output(config, "--seed", seed).tobytes() for seed in (1, 2, 1))
    assert first == again != other


def test_hopper_target_compiles_without_a_gpu(moe_run, tmp_path):
    moe_run.environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    args = [SMALL.write_config(tmp_path), "--target", "sm_90a"]
    (batch,) = moe_run.report(*args)["runs"]
    assert batch["output_rms"] is None
    assert "wgmma" in [kernel["unit"] for kernel in batch["kernels"]]
    assert "no GPU" in moe_run.refuse(*args, "--check")


def test_gpu_target_never_falls_back(moe_run, tmp_path):
    moe_run.environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert "GPU" in moe_run.refuse(SMALL.write_config(tmp_path), "--target", "cuda")


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["summary", "json"])
@pytest.mark.parametrize("path", ["cpu", "reference", "sm_90a", "sm_90a --emulate"])
def test_gpu_tests_fail_on_any_other_path(moe_run, tmp_path, path, form):
    moe_run.environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    printed = moe_run(SMALL.write_config(tmp_path), "--target", *path.split(), *form).stdout
    moe_run.target = "sm_90a"
    with pytest.raises(AssertionError):
        moe_run.assert_target(printed)


@pytest.mark.parametrize("backend", ["simulated"])
def test_driver_that_refuses_the_cubin_gets_the_ptx(run, cuda_tool, tmp_path):
    run.environment["PATH"] = os.path.dirname(cuda_tool("ptxas"))
    run.check(SMALL.write_config(tmp_path), [5])


@pytest.mark.gpu
def test_gpu_says_when_it_takes_the_plain_lowering(cuda, tmp_path):
    notes = cuda(SMALL.write_config(tmp_path), "--dtype", "f32").stderr
    assert "plain" in notes.replace(str(tmp_path), "")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("backend", "dtype", "target", "unit"),
    [
        ("cpu", "f32", "cpu", "simd"),
        pytest.param("emulated", "bf16", "sm_90a", "wgmma", marks=pytest.mark.hopper),
        pytest.param("emulated", "f32", "sm_90a", "fma", marks=pytest.mark.hopper),
        ("emulated-plain", "bf16", "gpu", "fma"),
    ],
    indirect=["backend"],
)
def test_report_names_what_ran(run, backend, tmp_path, dtype, target, unit):
    report = run.report(SMALL.write_config(tmp_path), "--dtype", dtype, "--tokens", 20)
    assert (report["version"], report["target"], report["dtype"]) == (1, target, dtype)
    assert report["emulated"] == (backend != "cpu")
    products = [kernel for kernel in report["runs"][0]["kernels"] if kernel["unit"]]
    assert products[-1]["unit"] == unit
    assert all(kernel["schedule"] for kernel in products)


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_bench(run, tmp_path):
    shape, tokens = Shape(512, 256, 8, 2), 200
    (result,) = run.report(shape.write_config(tmp_path), "--tokens", tokens, "--bench")["runs"]
    bench = result["bench"]
    flops = 6 * tokens * shape.top_k * shape.hidden * shape.width
    assert bench["tflops"] == pytest.approx(flops / bench["median_us"] / 1e6, rel=0.05)
    assert bench["floor_us"] > 0
    assert bench["gbps"] > 0
    # A kernel's time is what it adds, which for a short one can be lost in the noise.
    times = {kernel["name"]: kernel["us"] for kernel in result["kernels"]}
    assert min(times.values()) >= 0
    assert times["gate_up"] + times["down"] > 0
    assert sum(times.values()) == pytest.approx(bench["median_us"])


def test_missing_model(refuse, tmp_path):
    assert "nowhere" in refuse(tmp_path / "nowhere")


def test_missing_input(refuse, case, tmp_path):
    assert "nowhere.npy" in refuse(case.model, "--input", tmp_path / "nowhere.npy")


def test_unknown_model_type(refuse, case):
    edit_config(case, model_type="gpt_neox")
    assert "gpt_neox" in refuse(*case.args)


def test_dense_layer(refuse, case):
    message = refuse(case.model, "--layer", 2)
    assert "layer 2" in message
    assert "dense" in message


def test_layer_out_of_range(refuse, case):
    assert "layer 57" in refuse(case.model, "--layer", 57)


def test_wrong_input_width(refuse, case, tmp_path):
    np.save(tmp_path / "narrow.npy", case.input[:, :71])
    message = refuse(case.model, "--input", tmp_path / "narrow.npy")
    assert "narrow.npy" in message
    assert {"71", "72"} <= set(re.findall(r"\d+", message))


def test_input_without_hidden_states(refuse, case):
    save_file({"tokens": case.input}, case.input_file)
    assert "hidden_states" in refuse(*case.args)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 0}, "num_experts_per_tok|top_k"),
        ({"num_experts_per_tok": 25}, "num_experts_per_tok|top_k"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok|top_k"),
        ({"n_group": 5}, "group"),
    ],
    ids=["k=0", "k>E", "k>kept", "uneven"],
)
def test_impossible_routing(refuse, tmp_path, changes, cause):
    """Of 24 experts, 2 groups of 4 are kept."""
    config = json.loads((FIXTURES / "deepseek_v3/model/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    assert re.search(cause, refuse(tmp_path / "config.json"))


def test_invalid_layer_text(refuse, tmp_path):
    path = tmp_path / "broken.mlir"
    path.write_text(EXAMPLE.read_text().replace("%x, @router", "%x, @undeclared"))
    message = refuse(path)
    assert "broken.mlir" in message
    assert "undeclared" in message


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--dtype", "f8", "f8"),
        ("--tokens", "many", "many"),
        ("--ranks", 0, "ranks"),
        ("--dispatcher", "broadcast", "broadcast"),
        ("--schedule", "lanes=4", "lanes"),
    ],
)
def test_unusable_option(refuse, case, option, value, cause):
    assert cause in refuse(case.model, option, value)


def test_output_folder_missing(cpu, case, tmp_path):
    assert "nowhere" in cpu.refuse(*case.args, "--output", tmp_path / "nowhere/out.safetensors")


def test_tokens_are_cut_from_the_input(cpu, case):
    first = cpu.output(*case.args, "--tokens", 2)
    assert_close(first, case.expected.reshape(-1, first.shape[-1])[:2], LIMITS["bf16"])
    report = cpu.report(*case.args, "--tokens", "1,3", "--bench")
    assert [run["tokens"] for run in report["runs"]] == [1, 3]


def test_cannot_cut_more_tokens_than_the_input_has(refuse, case):
    assert "cannot cut 9999 tokens from" in refuse(*case.args, "--tokens", 9999)
