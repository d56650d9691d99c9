"""Quantised layers with random weights: their kernels, their memory and their traffic."""

import json

import numpy as np
import pytest

from harness import EXAMPLE, FIXTURES, LIMITS, Case, Shape, assert_close
from quantised import CONVERSIONS, FORMATS, ONE_PART, SCHEDULES, SCHEMES, fp4, write_checkpoints
from sharded import EXCHANGES, case, plan

ON_GPU = ["simulated", "cuda"]


@pytest.mark.parametrize("backend", ON_GPU, indirect=True)
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.hopper
def test_forced_schedules(run, backend, tmp_path, name):
    # Neither width is a whole number of stages, groups or tiles, and the pipelines wrap.
    config = Shape(416, 288, 2, 1).write_config(tmp_path, quantization_config=SCHEMES[name])
    options = [f"--schedule={schedule}" for schedule in SCHEDULES[name]]
    counts = "1,41,700" if backend == "cuda" else "90"
    report = run.report(config, "--tokens", counts, "--check", *options)
    for batch in report["runs"]:
        assert batch["check"]["error"] <= run.get_limit(config, dtype="bf16")
        units = {kernel["unit"] for kernel in batch["kernels"]}
        assert units - {"mma"} == {"wgmma", None}


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
@pytest.mark.parametrize("name", ["fp8-block", "fp4", "fp4-fp8", "w4a8-zeros", "int8-weights-only"])
def test_plain_lowering_reads_each_layout(run, tmp_path, name):
    config = Shape(160, 144, 3, 2).write_config(tmp_path, quantization_config=SCHEMES[name])
    run.check(config, [30], limit=run.get_limit(config, dtype="bf16"))


@pytest.mark.parametrize("backend", ["cpu", *ON_GPU], indirect=True)
@pytest.mark.parametrize("name", ["fp4", "awq", "fp8-weights-only"])
def test_fp8_activations_on_request(run, tmp_path, name):
    run.skip_without_fp8()
    quantised, floats = write_checkpoints(tmp_path, name, shape=Shape(288, 160, 2, 1))
    tokens = np.random.default_rng(0).standard_normal((70, 288))
    expected = run.reference().apply(tokens, floats)
    for count in 3, 70:
        output = run.apply(tokens[:count], quantised, "--fp8-activations").astype(float)
        error = np.linalg.norm(output - expected[:count]) / np.linalg.norm(expected[:count])
        assert LIMITS["bf16"] < error < LIMITS["e4m3"]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (None, [], "the experts' weights are not quantised"),
        ("fp4", ["--dtype=f32"], "those of f32 are never rounded"),
        ("w4a8", [], "the format has int8 activations"),
        ("int8-weights-only", [], "weights of int8"),
        ("gptq-order", [], "with act-order"),
    ],
)
def test_fp8_activations_are_refused(cpu, tmp_path, name, options, cause):
    config = Shape(128, 128, 2, 1).write_config(tmp_path, quantization_config=SCHEMES.get(name))
    assert cause in cpu.refuse(config, "--fp8-activations", *options)


@pytest.mark.parametrize("backend", ON_GPU, indirect=True)
@pytest.mark.parametrize("schedule", ["", pytest.param(ONE_PART, marks=pytest.mark.hopper)])
def test_fp4_exponents_far_below_their_rows_largest(run, monkeypatch, tmp_path, schedule):
    """Tokens that miss the largest group meet only 2^-11 of it. A group of zeros is no larger."""
    run.skip_without_fp8()

    def draw(random, rows, depth):
        exponents = np.full((rows, depth // 32), 122)
        exponents[:, 0] = 200
        if depth == 256:
            exponents[:, 2], exponents[:, 5] = 133, 1
        return fp4(random, rows, depth, exponents, zeros=slice(32))

    monkeypatch.setitem(FORMATS, "fp4-fp8", (SCHEMES["fp4-fp8"], draw))
    quantised, floats = write_checkpoints(tmp_path, "fp4-fp8", shape=Shape(256, 128, 2, 1))
    tokens = np.random.default_rng(0).standard_normal((20, 256))
    for unseen in slice(0), slice(64, 192):
        tokens[:, unseen] = 0
        output = run.apply(tokens, quantised, f"--schedule={schedule}")
        assert_close(output, run.reference().apply(tokens, floats), LIMITS["e4m3"])


@pytest.mark.parametrize("backend", ON_GPU, indirect=True)
@pytest.mark.parametrize("exponent", [49, 50])
def test_scale_that_a_decoder_would_overflow_is_refused(run, monkeypatch, tmp_path, exponent):
    def draw(random, rows, depth):
        exponents = np.full((rows, depth // 32), 122)
        exponents[:, 0] = 127 + exponent
        return fp4(random, rows, depth, exponents, zeros=slice(32))

    monkeypatch.setitem(FORMATS, "fp4", (FORMATS["fp4"][0], draw))
    quantised, floats = write_checkpoints(tmp_path, "fp4", shape=Shape(128, 128, 2, 1))
    tokens = np.random.default_rng(0).standard_normal((5, 128))
    if exponent == 50:
        assert "needs scales below 2^50, found 2^50" in run.refuse(quantised, "--tokens", 5)
    else:
        expected = run.reference().apply(tokens, floats)
        assert_close(run.apply(tokens, quantised), expected, LIMITS["bf16"])


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["cpu", *ON_GPU], indirect=True)
@pytest.mark.parametrize(("name", "limit"), CONVERSIONS.items())
def test_conversion_reports_its_cost(run, tmp_path, name, limit):
    if name == "fp8":
        run.skip_without_fp8()
    config = Shape(256, 144, 3, 2).write_config(tmp_path)
    report = run.check(config, [1, 12], "--quantize", name, limit=limit)
    check = report["runs"][1]["check"]
    assert check["limit"] == limit
    # Three products with uniform weights: 4 bits cost each of them 1 / 15.
    least, most = {"fp8": (0.05, 0.08), "int8": (0.008, 0.025)}.get(name, (0.1, 0.16))
    assert least < check["quantization_error"] < most


@pytest.mark.parametrize("name", ["gpt_oss", "llama4", "gemma4", "qwen3_next", "nemotron_h"])
def test_conversion_of_each_layout(cpu, name):
    """Transposed, interleaved and stacked tensors, a norm, and shared experts."""
    stored = Case(FIXTURES / name)
    options = [*stored.args, "--quantize", "int8"]
    assert_close(cpu.output(*options, "--dtype", "f32"), stored.expected, LIMITS["int8"])
    assert cpu.report(*options, "--check")["runs"][0]["check"]["passed"]


@pytest.mark.parametrize("backend", ["cpu", *ON_GPU], indirect=True)
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_rows_keep_to_their_own_scales(run, tmp_path, name):
    """Zeros, an outlier, tiny values and NaN, beside ordinary rows."""
    args = [Shape(256, 144, 2, 2).write_config(tmp_path), "--quantize", name]
    tokens = np.random.default_rng(0).standard_normal((8, 256))
    odd = tokens.copy()
    odd[0], odd[1, 7], odd[2], odd[3, 200], odd[4, 9] = 0, 1e6, 1e-6 * odd[2], np.nan, np.inf
    clean, output = run.apply(tokens, *args), run.apply(odd, *args)
    assert output[5:].tobytes() == clean[5:].tobytes()
    assert not output[0].any()
    assert not np.isfinite(output[3:5]).any()
    expected = run.reference().apply(odd[1:3], *args)
    for row, wanted in zip(output[1:3], expected, strict=True):
        assert_close(row[None], wanted[None], 1.5 * CONVERSIONS[name])


@pytest.mark.parametrize("backend", ON_GPU, indirect=True)
@pytest.mark.parametrize("name", ["fp8-block", "int8"])
def test_fused_quantiser_gives_the_same_bits(run, tmp_path, name):
    if name == "fp8-block":
        run.skip_without_fp8()
    config = Shape(128, 208, 2, 1).write_config(tmp_path, quantization_config=SCHEMES[name])
    args = [config, "--tokens", 70]
    outputs = []
    for columns, quantisers in ((256, 1), (128, 2)):
        forced = [*args, f"--schedule=gate_up.tile_columns={columns} gate_up.tile_rows=48"]
        kernels = run.report(*forced)["runs"][0]["kernels"]
        assert sum(kernel["name"].count("quantize") for kernel in kernels) == quantisers
        outputs.append(run.output(*forced).tobytes())
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("backend", ON_GPU, indirect=True)
@pytest.mark.parametrize("name", ["fp8", "w4a16"])
def test_batch_invariant(run, tmp_path, name):
    """Few rows take other instructions than many."""
    args = [Shape(256, 128, 2, 2).write_config(tmp_path), "--quantize", name, "--batch-invariant"]
    tokens = np.random.default_rng(0).standard_normal((100, 256))
    assert run.apply(tokens[:1], *args).tobytes() == run.apply(tokens, *args)[:1].tobytes()


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize(
    ("name", "bits"),
    [("fp8", 8), ("int8", 8 + 32 / 1024), ("w4a16", 4 + 16 / 128), ("fp4", 4 + 8 / 32)],
)
def test_weights_stay_quantised(moe_run, tmp_path, target, name, bits):
    """`bits` is what a checkpoint takes for a value."""
    scheme = {"quant_method": "mxfp4"} if name == "fp4" else None
    config = Shape(1024, 1024, 4, 2).write_config(tmp_path, quantization_config=scheme)
    options = [] if scheme else ["--quantize", name]
    report = moe_run.report(config, "--target", target, "--tokens", 1, *options)
    assert report["weight_bytes"] == pytest.approx(12 * 2**20 * bits / 8, rel=0.05)


@pytest.mark.parametrize(
    ("backend", "dispatcher"),
    [
        *(case(backend, name) for name in EXCHANGES for backend in ("cpu", "cuda")),
        case("simulated", "low-latency"),
    ],
)
def test_tokens_travel_quantised(run, tmp_path, dispatcher):
    """The ranks' tokens differ in size by 100, so a scale of the wrong row would show."""
    run.skip_without_fp8()
    config = Shape(256, 128, 4, 2).write_config(tmp_path)
    tokens = np.random.default_rng(0).standard_normal((10, 256)) * np.repeat([0.1, 10], 5)[:, None]
    options = [config, *plan(1, 2, dispatcher)]
    expected = run.reference().apply(tokens, config, "--quantize", "fp8")
    output = run.apply(tokens, *options, "--quantize", "fp8")
    for rank in (slice(0, 5), slice(5, 10)):
        assert_close(output[rank], expected[rank], LIMITS["e4m3"])
    narrow, wide = (
        run.report(*options, "--tokens", 10, *more)["runs"][0] for more in (["--quantize=fp8"], [])
    )
    # A row goes out with 256 codes and a scale in place of 512 bytes, and comes back as before.
    assert 0.74 < narrow["traffic"]["bytes"] / wide["traffic"]["bytes"] < 0.8
    forecast, traffic = narrow["forecast"], narrow["traffic"]
    assert traffic["bytes"] == forecast["fixed_bytes"] + traffic["rows"] * forecast["row_bytes"]


def test_split_that_would_cut_a_block(cpu, tmp_path):
    config = Shape(128, 1536, 2, 1).write_config(tmp_path)
    cpu.check(config, [5], "--quantize", "fp8", *plan(8, 1, "local"), dtype="f32")


@pytest.mark.parametrize("name", CONVERSIONS)
def test_shared_expert_is_folded(cpu, tmp_path, name):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "n_shared_experts": 2}
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "deepseek_v3"} | sizes | routing))
    report = cpu.check(config, [9], "--quantize", name, dtype="f32")
    assert not any("shared" in kernel["name"] for kernel in report["runs"][0]["kernels"])


def test_bad_conversion_is_refused(cpu, tmp_path):
    config = Shape(64, 64, 2, 1).write_config(tmp_path)
    assert "fp8, int8, w4a8 or w4a16, got 'fp6'" in cpu.refuse(config, "--quantize=fp6")
    assert "mark the weights as quantized" in cpu.refuse(EXAMPLE, "--quantize=fp8")
    assert "give the weights inputs" in cpu.refuse(EXAMPLE, "--fp8-activations")
