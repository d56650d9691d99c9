"""A quantised checkpoint gives what a float one with the same values gives."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import LIMITS, Shape, assert_close
from sharded import case, plan

# Neither size is a whole number of the blocks or groups below, except MX's 32.
SHAPE = Shape(hidden=160, width=96, experts=3, top_k=2)
BLOCK = "model.layers.0.mlp"
FIRST = f"{BLOCK}.experts.0.gate_proj"
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(codes, order=range(8), dtype=np.int32):
    """Fills each element with the neighbours along the last axis, nibble p with `order[p]`."""
    count = len(order)
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)]).reshape(len(codes), -1, count)
    return sum(padded[..., at] << 4 * p for p, at in enumerate(order)).astype(dtype)


def draw_scales(random, rows, depth, block, size, dtype=np.float32):
    """The grid, and the scale of each value."""
    grid = random.uniform(0.5, 1.5, (-(-rows // block[0]), -(-depth // block[1]))) * size
    grid = grid.astype(dtype)
    return grid, grid.astype(float)[
        np.ix_(np.arange(rows) // block[0], np.arange(depth) // block[1])
    ]


def fp8(block, name):
    def draw(random, rows, depth):
        bits = random.integers(0, 127, (rows, depth)) + 128 * random.integers(0, 2, (rows, depth))
        codes = bits.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
        grid, scales = draw_scales(random, rows, depth, block, 1e-3)
        tensors = {"weight": codes, name: grid, "input_scale": np.ones((), np.float32)}
        return codes.astype(float) * scales, tensors

    return draw


def int8(random, rows, depth):
    codes = random.integers(-128, 128, (rows, depth), np.int8)
    grid, scales = draw_scales(random, rows, depth, (1, depth), 1e-3, ml_dtypes.bfloat16)
    return codes * scales, {"weight": codes, "weight_scale": grid}


def fp4(random, rows, depth):
    codes = random.integers(0, 16, (rows, depth))
    exponents = random.integers(120, 124, (rows, depth // 32), np.uint8)
    tensors = {
        "weight": pack(codes, range(2), np.int8),
        "scale": exponents.view(ml_dtypes.float8_e8m0fnu),
    }
    return FP4[codes] * 2.0 ** (exponents.repeat(32, axis=1) - 127.0), tensors


def int4(form, *, shuffled=False, zeros=True, offset=0):
    def draw(random, rows, depth):
        codes = random.integers(0, 16, (rows, depth))
        groups = (random.permutation(depth) if shuffled else np.arange(depth)) // 64
        grid, _ = draw_scales(random, rows, depth, (1, 64), 0.02, np.float16)
        points = random.integers(0, 16, grid.shape) if zeros else np.full(grid.shape, 8)
        values = (codes - points[:, groups] - offset) * grid.astype(float)[:, groups]
        groups = groups.astype(np.int32)
        if form == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            packed = {"qweight": pack(codes.T, order), "qzeros": pack(points.T, order)}
            return values, packed | {"scales": grid.T}
        if form == "gptq":
            packed = {"qweight": pack(codes).T, "qzeros": pack(points.T)}
            return values, packed | {"scales": grid.T, "g_idx": groups}
        tensors = {"weight_packed": pack(codes), "weight_scale": grid}
        tensors["weight_shape"] = np.array([rows, depth])
        tensors |= {"weight_zero_point": pack(points.T).T} if zeros else {}
        return values, tensors | ({"weight_g_idx": groups} if shuffled else {})

    return draw


def compressed(form, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": f"{form}-quantized",
        "config_groups": {"group_0": {"weights": weights}},
    }


FP8 = {"quant_method": "fp8"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = GPTQ | {"quant_method": "awq"}
W4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
FORMATS = {
    "fp8-block": (FP8 | {"weight_block_size": [64, 128]}, fp8((64, 128), "weight_scale_inv")),
    "fp8-tensor": (FP8 | {"activation_scheme": "static"}, fp8((999, 999), "weight_scale")),
    "fp8-channel": (compressed("float", strategy="channel"), fp8((1, 999), "weight_scale")),
    "fp4": (FP8 | {"weight_block_size": [128, 128]}, fp4),
    "int8": (compressed("int", strategy="channel"), int8),
    "w4a16": (compressed("pack", **W4), int4("packed", zeros=False)),
    "w4a16-zeros-order": (compressed("pack", **W4, symmetric=False), int4("packed", shuffled=True)),
    "gptq-order": (GPTQ | {"desc_act": True}, int4("gptq", shuffled=True, offset=1)),
    "gptq-v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, int4("gptq")),
    "awq": (AWQ, int4("awq")),
}


@pytest.fixture
def write(tmp_path):
    """Writes a quantised folder, and a float one. A change of None removes a tensor."""

    def write(name, config=None, changes=None):
        own, draw = FORMATS[name]
        random = np.random.default_rng(0)
        floats, stored = {}, {}
        for tensor, shape in SHAPE.tensor_shapes().items():
            if ".experts." not in tensor:
                floats[tensor] = stored[tensor] = random.normal(size=shape).astype(np.float32)
                continue
            values, parts = draw(random, *shape)
            floats[tensor] = values.astype(np.float32)
            stored |= {tensor.removesuffix("weight") + key: part for key, part in parts.items()}
        folders = tmp_path / "quantised", tmp_path / "float"
        for folder, tensors, scheme in zip(
            folders, (stored | (changes or {}), floats), (config or own, None), strict=True
        ):
            folder.mkdir()
            SHAPE.write_config(folder, quantization_config=scheme)
            kept = {key: part.copy() for key, part in tensors.items() if part is not None}
            save_file(kept, folder / "model.safetensors")
        return folders

    return write


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("backend", "dtype", "sharding"),
    [
        case("cpu", "f32", (1, 1, "local")),
        # The slices start within a block, a group and a packed word.
        case("cpu", "f32", (5, 1, "local")),
        case("cuda", "bf16", (1, 2, "all-to-all")),
    ],
)
def test_format(moe_run, run, write, name, dtype, sharding):
    quantised, floats = write(name)
    expected = moe_run.output(floats, "--target", "reference", "--dtype", dtype)
    output = run.output(quantised, "--dtype", dtype, *plan(*sharding))
    assert_close(output.astype(np.float32), expected.astype(np.float32), LIMITS[dtype])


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


def test_says_what_is_not_quantised(cpu, write):
    note = "quantised weights are expanded to bf16, and activations are not quantised"
    assert note in cpu(write("fp8-block")[0]).stderr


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
        (compressed("nvfp4-pack", **W4), "nvfp4-pack-quantized"),
        (compressed("pack", **W4) | {"transform_config": {"r1": {}}}, "transform_config"),
        (compressed("int", strategy="channel", symmetric=False), "symmetric"),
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
        ("w4a16", "weight_zero_point", np.zeros((12, 3), np.int32), "unused tensor"),
        ("fp8-block", "weight_scale_inv", np.ones((1, 2), np.float32), "to have shape [2, 2]"),
    ],
)
def test_damage_is_refused(cpu, write, name, part, values, message):
    error = cpu.refuse(write(name, changes={f"{FIRST}.{part}": values})[0])
    assert message in error
    assert f"{FIRST}.{part}" in error
