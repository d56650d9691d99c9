"""A quantised checkpoint gives what a float one with the same values gives."""

import functools
import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import LIMITS, Shape, assert_close
from quantised import (
    AUTO_ROUND,
    AWQ,
    FORMATS,
    FP8,
    FP8_BLOCK,
    GPTQ,
    INT8_TOKENS,
    NVFP4,
    STORAGES,
    W4,
    W8,
    compressed,
    fp4,
    write_checkpoints,
)
from sharded import case, plan

# Neither size is a whole number of the blocks or groups below, except MX's 32.
SHAPE = Shape(hidden=160, width=96, experts=3, top_k=2)
BLOCK = "model.layers.0.mlp"
FIRST = f"{BLOCK}.experts.0.gate_proj"


@pytest.fixture
def write(tmp_path):
    return functools.partial(write_checkpoints, tmp_path, shape=SHAPE)


def assert_same(run, folders, dtype, *options, batch=()):
    quantised, floats = folders
    expected = run.reference().output(floats, "--dtype", dtype, *batch)
    output = run.output(quantised, "--dtype", dtype, *batch, *options)
    limit = run.get_limit(quantised, dtype=dtype)
    assert_close(output.astype(np.float32), expected.astype(np.float32), limit)


@pytest.mark.quick
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("backend", "dtype", "sharding"),
    [
        case("cpu", "f32", (1, 1, "local")),
        # The slices start within a block, a group and a packed word, or are padding.
        case("cpu", "f32", (5, 1, "local")),
        case("cpu", "bf16", (2, 2, "all-gather")),
        case("simulated", "bf16", (1, 1, "local")),
        case("simulated-plain", "bf16", (1, 1, "local")),
        ("cuda", "f16", (1, 1, "local")),
        case("cuda", "bf16", (1, 2, "all-to-all")),
        ("cuda-plain", "bf16", (1, 1, "local")),
    ],
)
def test_format(run, write, name, dtype, sharding):
    assert_same(run, write(name), dtype, *plan(*sharding))


@pytest.mark.parametrize("name", STORAGES)
def test_storage(cpu, write, name):
    assert_same(cpu, write(name), "f32", *plan(2, 1, "local"))


@pytest.mark.parametrize("backend", ["simulated", "simulated-sm_80", "cuda", "cuda-mma"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_each_nvfp4_scale_counts(run, write, dtype):
    """The small scales of every second row would vanish in the norm of a whole output."""
    quantised, floats = write("nvfp4")
    expected = run.reference().output(floats, "--dtype", dtype).astype(float)
    errors = run.output(quantised, "--dtype", dtype) - expected
    assert (np.linalg.norm(errors, axis=0) < 0.03 * np.linalg.norm(expected, axis=0)).all()


def test_modelopt_fp8_without_input_scales_rounds_nothing(cpu, write):
    folders = write("modelopt-fp8", changes={f"{FIRST}.input_scale": None})
    layer = cpu(folders[0], "--emit", "moe").stdout
    assert re.findall(r"@(\w+) .* quantized .*> inputs", layer) == ["up", "down"]
    assert_same(cpu, folders, "bf16")


def test_layer_of_bytes_reads_narrower_integers(cpu, write, tmp_path):
    """Version 0.1.0 emitted such layers for 4-bit integers that are stored in bytes."""
    (quantised, floats), layer = write("naive-int4"), tmp_path / "layer.mlir"
    layer.write_text(
        cpu(quantised, "--dtype", "f32", "--emit", "moe").stdout.replace("int4", "int8")
    )
    expected = cpu.reference().output(floats, "--dtype", "f32")
    assert_close(cpu.output(layer, "--weights", quantised), expected, LIMITS["f32"])


@pytest.mark.parametrize(
    ("backend", "name", "width"),
    [
        case("simulated", "fp8-block", 256),
        case("simulated", "fp8-block", 384),
        case("simulated", "fp8-token-groups", 384),
        case("simulated", "fp4", 96),
        case("simulated", "gptq-order", 384),
        case("simulated", "w4a16-zeros-order", 192),
        case("cuda", "fp8-block", 384),
        case("cuda", "gptq-order", 384),
    ],
)
def test_slices_keep_their_scales(run, write, name, width):
    """Half of 384 is within a block of 128. A shuffled group has values on both ranks."""
    folders = write(name, shape=Shape(128, width, 2, 2))
    assert_same(run, folders, "bf16", *plan(2, 1, "local"), batch=["--tokens", 5])


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(case("cpu", name) for name in ("fp8-block", "fp8-tensor", "int8", "nvfp4", "gptq-order")),
        case("simulated", "fp8-block"),
        case("simulated", "w4a16-zeros-order"),
        case("cuda", "fp8-block"),
    ],
)
def test_placement_moves_the_scales_too(run, write, tmp_path, name):
    """Under one graph, experts change slots and ranks, and gain and lose copies."""
    folder, options = write(name)[0], [*plan(1, 2, "low-latency"), "--capturable"]
    for number, slots in enumerate([[2, 0, 1, 2], [1, -1, 0, 2]]):
        path = tmp_path / f"placement-{number}.json"
        path.write_text(json.dumps({"version": 1, "experts": 3, "slots": slots}))
        options += ["--placement", path]
    report = run.report(folder, "--tokens", 9, "--check", *options)
    assert len(report["runs"]) == 2
    for batch in report["runs"]:
        assert batch["check"]["error"] <= run.get_limit(folder, dtype="bf16")
        assert batch["check"]["near_ties"] < batch["check"]["tokens"]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("fp8-block", "<codes = e4m3, group = 128>"),
        ("fp8-small-blocks", "<codes = e4m3, group = 32, scale = power_of_two>"),
        ("fp8-token-groups", "<codes = e4m3, group = 32>"),
        ("fp8-tensor", "<codes = e4m3, scale = static>"),
        ("fp8-channel", "<codes = e4m3>"),
        ("int8", "<codes = int8>"),
        ("fp4", None),
        ("fp8-weights-only", None),
    ],
)
def test_activations_follow_the_configuration(cpu, write, name, inputs):
    folder = write(name)[0]
    gate = re.search(r"moe.weight @gate .*", cpu(folder, "--emit", "moe").stdout)[0]
    assert "quantized" in gate
    assert gate.partition(" inputs ")[2] == (inputs or "")
    assert "inputs" not in cpu(folder, "--emit", "moe", "--dtype", "f32").stdout


def test_layer_of_another_format_is_refused(cpu, write, tmp_path):
    quantised, layer = write("awq")[0], tmp_path / "layer.mlir"
    layer.write_text(cpu(quantised, "--emit", "moe").stdout.replace("group = 64", "group = 32"))
    error = cpu.refuse(layer, "--weights", quantised)
    assert "for each 1 x 32, zero points, found int4 with a scale of f16 for each 1 x 64" in error


def test_layer_with_zero_points_reads_symmetric_weights(cpu, write, tmp_path):
    """Version 0.1.0 emitted such layers for symmetric GPTQ."""
    (quantised, floats), layer = write("gptq-symmetric", GPTQ), tmp_path / "layer.mlir"
    cpu(quantised, "--dtype", "f32", "--emit", "moe", "-o", layer)
    assert "zeros" in layer.read_text()
    SHAPE.write_config(quantised, quantization_config=GPTQ | {"sym": True})
    expected = cpu.reference().output(floats, "--dtype", "f32")
    assert_close(cpu.output(layer, "--weights", quantised), expected, LIMITS["f32"])


def test_stacked_mxfp4_is_not_transposed(moe_run, tmp_path):
    """gpt-oss stores floats as [in, out] and blocks as [out, in], and its matrices are square."""
    random = np.random.default_rng(0)
    common = {"router.weight": (2, 64), "router.bias": (2,), "experts.down_proj_bias": (2, 64)}
    common["experts.gate_up_proj_bias"] = (2, 128)
    floats = {name: random.normal(size=shape).astype(np.float32) for name, shape in common.items()}
    stored = dict(floats)
    for name, rows in (("experts.gate_up_proj", 128), ("experts.down_proj", 64)):
        values, parts = fp4(random, 2 * rows, 64)
        floats[name] = values.reshape(2, rows, 64).swapaxes(1, 2).astype(np.float32, order="C")
        stored[f"{name}_blocks"] = parts["weight"].view(np.uint8).reshape(2, rows, 2, 16)
        stored[f"{name}_scales"] = parts["scale"].view(np.uint8).reshape(2, rows, 2)
    sizes = {"intermediate_size": 64, "num_local_experts": 2, "model_type": "gpt_oss"}
    outputs = []
    for tensors, scheme in ((floats, None), (stored, {"quant_method": "mxfp4"})):
        Shape(64, 64, 2, 2).write_config(tmp_path, **sizes, quantization_config=scheme)
        named = {f"{BLOCK}.{name}": values for name, values in tensors.items()}
        save_file(named, tmp_path / "model.safetensors")
        outputs.append(moe_run.output(tmp_path, "--target", "cpu", "--dtype", "f32"))
    assert_close(*outputs, 1e-6)


def test_quantised_model_is_not_converted(cpu, write):
    assert "quantised already" in cpu.refuse(write("awq")[0], "--quantize", "fp8")


def test_emitted_layer_reads_the_same_folder(cpu, write, tmp_path):
    quantised, layer = write("awq")[0], tmp_path / "layer.mlir"
    cpu(quantised, "--emit", "moe", "-o", layer)
    assert (cpu.output(layer, "--weights", quantised) == cpu.output(quantised)).all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'quantization_config.quant_method' \"bitsandbytes\""),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (GPTQ | {"bits": 3}, "'quantization_config.bits' 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (compressed("nvfp4-pack", **W4), "weights.type"),
        (compressed("marlin", **W4), "marlin-quantized"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        (AUTO_ROUND | {"spinquant_config": {"r1": True, "online_r1_rotation": True}}, "online_r1"),
        (AUTO_ROUND | {"spinquant_config": {"r4": True}}, "spinquant_config.r4"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "mlx"),
        (compressed("pack", INT8_TOKENS, **W8, symmetric=False), "weights.symmetric"),
        (compressed("pack", **W4) | {"transform_config": {"r1": {}}}, "transform_config"),
        (compressed("int", strategy="channel", symmetric=False), "symmetric"),
        (compressed("pack", INT8_TOKENS | {"symmetric": False}, **W4), "activations.symmetric"),
        (compressed("pack", INT8_TOKENS | {"num_bits": 4}, **W4), "activations.num_bits"),
        (compressed("pack", INT8_TOKENS | {"scale_dtype": "torch.int16"}, **W4), "scale_dtype"),
        (compressed("pack", {"group_size": 32}, **W4), "activations.group_size"),
        (compressed("pack", **W4, dynamic=True), "weights.dynamic"),
        (compressed("pack", **W4, actorder="other"), "weights.actorder"),
        (compressed("int", strategy="channel", num_bits=16), "weights.num_bits"),
        (compressed("pack", **W4) | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity"),
        (FP8_BLOCK | {"moe_quant_algo": "INT4"}, "moe_quant_algo"),
        (FP8_BLOCK | {"quant_algo": "MIXED_PRECISION"}, "quant_algo"),
        (FP8_BLOCK | {"store_dtype": "mxfp4"}, "store_dtype"),
        (FP8_BLOCK | {"expert_dtype": "int4"}, "expert_dtype"),
        (FP8_BLOCK | {"weight_per_tensor": True}, "weight_per_tensor"),
        (FP8_BLOCK | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "config.format"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"format": "gemv"}, "gemv"),
        (AWQ | {"w_bit": 8}, "w_bit"),
    ],
)
def test_scheme_is_refused(cpu, write, config, message):
    assert message in cpu.refuse(write("awq", config)[0])


@pytest.mark.parametrize(
    ("name", "part", "values", "message"),
    [
        ("awq", "scales", None, "has no tensor"),
        ("awq", "qzeros", None, "has no tensor"),
        ("awq", "qweight", np.zeros((160, 12), np.int8), "to be I32, found I8"),
        ("awq", "weight", np.zeros((96, 160), np.float32), "has both"),
        ("gptq-v2", "g_idx", np.full(160, 3, np.int32), "groups from 0 to 2, found 3"),
        ("w4a16", "weight_shape", np.array([96, 161]), "to fit in [96, 160]"),
        ("w4a16", "weight_zero_point", np.eye(12, 3, dtype=np.int32), "scheme is symmetric"),
        ("int8", "weight_zero_point", np.eye(96, 1, -95, np.int8), "scheme is symmetric"),
        ("int8", "input_zero_point", np.ones(1, np.int8), "scheme is symmetric"),
        ("gptq-symmetric", "qzeros", np.full((3, 12), 0x77777778, np.int32), "'sym' is true"),
        ("gptq-symmetric", "bias", np.eye(96, dtype=np.float16)[-1] * 2**-24, "unused tensor"),
        ("gptq-symmetric", "bias", np.full(96, np.nan, np.float16), "unused tensor"),
        ("fp8-block", "weight_scale_inv", None, "has no scales for the F8_E4M3 tensor"),
        ("int8", "weight_scale", None, "has no scales for the I8 tensor"),
        ("nvfp4", "weight_scale_2", None, "which NVFP4 needs"),
        ("nvfp4", "weight_scale_2", np.ones(3, np.float32), "to have shape [1]"),
        ("nvfp4", "weight_scale", np.ones((96, 10), np.float32), "to be F8_E4M3, found F32"),
        ("nvfp4", "weight_global_scale", np.ones(1, np.float32), "no part of the stated format"),
        ("nvfp4", "pre_quant_scale", np.ones(160, np.float32), "unused tensor"),
        ("fp8-block", "weight_scale_2", np.ones(1, np.float32), "no part of the stated format"),
        ("naive-int4", "weight", np.full((96, 160), 8, np.int8), "from -8 to 7"),
        ("fp8-tensor", "input_scale", np.zeros((), np.float32), "to be positive, found 0"),
        ("fp8-block", "weight_scale_inv", np.ones((1, 2), np.float32), "to have shape [2, 2]"),
    ],
)
def test_damage_is_refused(cpu, write, name, part, values, message):
    error = cpu.refuse(write(name, changes={f"{FIRST}.{part}": values})[0])
    assert message in error
    assert f"{FIRST}.{part}" in error


@pytest.mark.parametrize(
    ("name", "part", "key"),
    [("gptq-order", "g_idx", "desc_act"), ("w4a16-zeros-order", "weight_g_idx", "actorder")],
)
def test_activation_order_needs_its_groups(cpu, write, name, part, key):
    error = cpu.refuse(write(name, changes={f"{FIRST}.{part}": None})[0])
    assert f"no g_idx for tensor '{FIRST}." in error
    assert f"'{key}'" in error


def two_groups(**second):
    scheme = compressed("pack", **W4, observer="minmax")
    scheme["config_groups"]["group_1"] = {"weights": W4} | second
    return scheme


EIGHTS = np.full((3, 12), 0x88888888, np.uint32).view(np.int32)
SORTED = GPTQ | {"sym": True, "desc_act": True}


@pytest.mark.parametrize(
    ("name", "config", "part", "values"),
    [
        ("gptq-symmetric", None, "qzeros", EIGHTS),
        ("gptq-symmetric", None, "bias", np.zeros(96, np.float16)),
        ("gptq-symmetric", SORTED | {"static_groups": True}, "g_idx", None),
        ("gptq-order", SORTED | {"dynamic": {"+:.*experts.*": {"sym": False}}}, "bias", None),
        ("int8", None, "weight_zero_point", np.zeros((96, 1), np.int8)),
        ("int8", None, "input_zero_point", np.zeros(1, np.int8)),
        ("fp8-channel", None, "weight_zero_point", np.zeros((96, 1), ml_dtypes.float8_e4m3fn)),
        ("w4a16", None, "weight_zero_point", np.zeros((12, 3), np.int32)),
        ("w4a16", None, "weight_zero_point", EIGHTS.T),
        ("w4a16", two_groups(weights=W4 | {"observer": "mse", "actorder": "weight"}), "bias", None),
        ("fp8-block", FORMATS["fp8-block"][0] | {"fmt": "float8_e4m3fn"}, "bias", None),
    ],
)
def test_harmless_variant_runs(cpu, write, name, config, part, values):
    quantised, floats = write(name, config, {f"{FIRST}.{part}": values})
    outputs = (cpu.reference().output(folder, "--dtype", "f32") for folder in (quantised, floats))
    assert_close(*outputs, 1e-6)


@pytest.mark.parametrize(
    ("name", "config", "codes", "method"),
    [
        ("gptq-v2", None, "qweight", "gptq"),
        ("awq", None, "qweight", "awq"),
        ("awq", FP8, "qweight", "awq"),
        ("w4a16", None, "weight_packed", "compressed-tensors"),
    ],
)
def test_codes_need_their_configuration(cpu, write, tmp_path, name, config, codes, method):
    folder, layer = write(name)[0], tmp_path / "layer.mlir"
    cpu(folder, "--emit", "moe", "-o", layer)
    SHAPE.write_config(folder, quantization_config=config)
    for model in ([folder], [layer, "--weights", folder / "model.safetensors"]):
        error = cpu.refuse(*model)
        assert re.search(rf"_proj\.{codes}'.*'quantization_config'.*{method}", error)


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("fp8-tensor", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ("gptq-order", "quantize_config.json", {"checkpoint_format": "gptq_v2"}, "disagree"),
    ],
)
def test_side_file_must_agree(cpu, write, name, file, content, message):
    folder = write(name)[0]
    (folder / file).write_text(json.dumps(content))
    assert re.search(f"{file}.*{message}", cpu.refuse(folder))
