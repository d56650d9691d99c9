"""A scheme belongs to a module, and any format may be stacked, in either orientation."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import LIMITS, Shape, assert_close
from quantised import (
    AUTO_ROUND,
    FORMATS,
    FP8_BLOCK,
    GPTQ,
    INT8_TOKENS,
    NVFP4,
    STORAGES,
    W4,
    W8,
    compressed,
    fp8,
    integers,
)
from sharded import plan

DRAWS = {name: draw for name, (_, draw) in (FORMATS | STORAGES).items()}
DRAWS["fp8-128"] = fp8((128, 128), "weight_scale_inv")
DRAWS["gptq-32"] = integers("gptq", group=32, version=1)
DRAWS["gptq"] = integers("gptq", version=1)
DRAWS["float"] = lambda random, *sizes: (
    values := random.normal(0, 0.1, sizes).astype(np.float32),
    {"weight": values},
)
BLOCK = "model.layers.0.mlp"
SHAPE = Shape(hidden=160, width=96, experts=3, top_k=2)


def write_both(parent, shape, floats, stored, scheme, **keys):
    router = np.random.default_rng(1).normal(size=(shape.experts, shape.hidden))
    folders = parent / "quantised", parent / "float"
    for folder, tensors, own in zip(folders, (stored, floats), (scheme, None), strict=True):
        folder.mkdir()
        shape.write_config(folder, quantization_config=own, **keys)
        tensors = tensors | {"gate.weight": router}
        named = {f"{BLOCK}.{name}": np.array(part, order="C") for name, part in tensors.items()}
        save_file(named, folder / "model.safetensors")
    return folders


def assert_same(cpu, quantised, floats):
    expected = cpu.reference().output(floats, "--dtype", "f32")
    assert_close(cpu.reference().output(quantised, "--dtype", "f32"), expected, 1e-6)
    assert_close(cpu.output(quantised, "--dtype", "f32", *plan(2, 1, "local")), expected, 1e-4)


def read_codecs(cpu, model):
    """Without the type of the scales, which only tensors tell for sure."""
    layer = re.sub(r", scales = b?f\d+", "", cpu(model, "--emit", "moe").stdout)
    return dict(re.findall(r"moe.weight @(\w+) .* quantized (.*)", layer))


def write_mixed(parent, scheme, routed, shared):
    random = np.random.default_rng(0)
    floats, stored = {}, {}
    owners = {f"experts.{e}": routed for e in range(SHAPE.experts)} | {"shared_expert": shared}
    for owner, name in owners.items():
        for projection in "gate", "up", "down":
            sizes = (SHAPE.width, SHAPE.hidden)[:: -1 if projection == "down" else 1]
            values, parts = DRAWS[name](random, *sizes)
            floats[f"{owner}.{projection}_proj.weight"] = values
            stored |= {f"{owner}.{projection}_proj.{key}": part for key, part in parts.items()}
    switch = {"shared_expert_gate.weight": random.normal(0, 0.1, (1, SHAPE.hidden))}
    keys = {"model_type": "qwen2_moe", "shared_expert_intermediate_size": SHAPE.width}
    return write_both(parent, SHAPE, floats | switch, stored | switch, scheme, **keys)


def groups(*given):
    named = {f"group_{index}": group for index, group in enumerate(given)}
    return compressed("pack") | {"format": "mixed-precision", "config_groups": named}


def packed(targets, weights, **more):
    return {"format": "pack-quantized", "targets": targets, "weights": weights} | more


def by_module(**algorithms):
    listed = {f"{BLOCK}.{name}": {"quant_algo": value} for name, value in algorithms.items()}
    return NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}


SHARED = "re:.*shared_expert\\."
UNREAD = packed(["re:.*self_attn"], W4 | {"num_bits": 3}, output_activations=INT8_TOKENS)


@pytest.mark.parametrize(
    ("scheme", "routed", "shared"),
    [
        # An expression comes before a class, and a name before an expression.
        (groups(packed(["Linear"], W4), packed([SHARED], W8), UNREAD), "w4a16", "w8a16"),
        (groups(packed(["re:.*"], W4), packed(["mlp.shared_expert"], W8)), "w4a16", "w8a16"),
        # Only the targets tell these apart.
        (
            groups(packed(["Linear"], W4, input_activations=INT8_TOKENS), packed([SHARED], W4)),
            "w4a8",
            "w4a16",
        ),
        (
            GPTQ | {"dynamic": {"+:.*shared_": {"bits": 8}, "+:.*attn": {"bits": 3}}},
            "gptq",
            "gptq-8",
        ),
        (GPTQ | {"dynamic": {r".*\.experts": {"group_size": 32}}}, "gptq-32", "gptq"),
        (GPTQ | {"dynamic": {"-:.*shared_": {}, "+:.*": {"bits": 8}}}, "gptq-8", "float"),
        (AUTO_ROUND | {"extra_config": {r"shared_expert\.": {"bits": 8}}}, "gptq", "gptq-8"),
        (by_module(experts="NVFP4", shared_expert="FP8", attn="W4A8_AWQ"), "nvfp4", "fp8-tensor"),
        (by_module(experts="W4A16_NVFP4"), "nvfp4", "float"),
        (FP8_BLOCK | {"moe_quant_algo": "NVFP4", "ignore": ["*.shared_*"]}, "nvfp4", "fp8-128"),
        (STORAGES["w4afp8"][0], "w4afp8", "fp8-128"),
    ],
)
def test_each_module_has_its_scheme(cpu, tmp_path, scheme, routed, shared):
    quantised, floats = write_mixed(tmp_path, scheme, routed, shared)
    assert_same(cpu, quantised, floats)
    codecs = read_codecs(cpu, quantised)
    assert codecs["up"] != codecs.get("shared_up")
    assert ("shared_up" in codecs) == (shared != "float")
    assert read_codecs(cpu, quantised / "config.json") == codecs


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (GPTQ | {"dynamic": {".*experts": {"bits": 8}, ".*": {"bits": 4}}}, "different schemes"),
        (GPTQ | {"dynamic": {r".*(?<!shared_)experts": {"bits": 8}}}, "from the pattern"),
    ],
)
def test_tensors_settle_what_the_configuration_cannot(cpu, tmp_path, scheme, message):
    quantised, floats = write_mixed(tmp_path, scheme, "gptq-8", "gptq")
    assert_same(cpu, quantised, floats)
    assert message in cpu.refuse(quantised / "config.json")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (packed([SHARED], W4 | {"num_bits": 3}), "group_1.weights.num_bits"),
        (packed(["Linear"], W4, input_activations=INT8_TOKENS), "schemes"),
    ],
)
def test_unread_or_doubtful_scheme_of_an_expert_is_refused(cpu, tmp_path, second, message):
    folder = write_mixed(tmp_path, groups(packed(["Linear"], W4), second), "w4a16", "w4a16")[0]
    assert all(message in cpu.refuse(model) for model in (folder, folder / "config.json"))


def test_side_file_alone_states_the_format(cpu, tmp_path):
    quantised, floats = write_mixed(tmp_path, None, "nvfp4", "float")
    assert "need a 'quantization_config'" in cpu.refuse(quantised)
    content = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*shared_expert*"]}}
    (quantised / "hf_quant_config.json").write_text(json.dumps(content))
    assert_same(cpu, quantised, floats)
    assert read_codecs(cpu, quantised / "config.json") == read_codecs(cpu, quantised)


def write_stacked(parent, name, scheme, shape, *, transposed, halves=False):
    """With `halves`, the gate and the up projection are quantised apart and then joined."""
    random = np.random.default_rng(0)

    def draw(rows, depth, pieces):
        drawn = [DRAWS[name](random, rows // pieces, depth) for _ in range(pieces)]
        if pieces == 1:
            return drawn[0]
        parts = {key: np.vstack([own[key] for _, own in drawn]) for key in drawn[0][1]}
        return np.vstack([values for values, _ in drawn]), parts

    def stack(matrices):
        stacked = np.stack(matrices)
        return stacked.swapaxes(1, 2) if transposed and stacked.ndim == 3 else stacked

    floats, stored = {}, {}
    for stem, *sizes in (
        ("experts.gate_up_proj", 2 * shape.width, shape.hidden, 1 + halves),
        ("experts.down_proj", shape.hidden, shape.width, 1),
    ):
        drawn = [draw(*sizes) for _ in range(shape.experts)]
        floats[stem] = stack([values for values, _ in drawn])
        for key in drawn[0][1].keys() - {"weight_shape"}:
            suffix = key.removeprefix("weight") if key.startswith("weight") else f"_{key}"
            stored[stem + suffix] = stack([parts[key] for _, parts in drawn])
    family = "qwen3_vl_moe" if transposed else "qwen3_moe"
    return write_both(parent, shape, floats, stored, scheme, model_type=family)


SQUARE = Shape(hidden=192, width=96, experts=3, top_k=2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "halves"),
    [
        *(
            (name, SHAPE, False)
            for name in ("fp8-block", "fp8-tensor", "w4a16-zeros-order", "gptq-8", "mxfp4-packed")
        ),
        *((name, SHAPE, True) for name in ("fp8-block", "fp8-tensor", "nvfp4", "nvfp4-packed")),
        ("fp8-channel", SQUARE, False),
        ("fp8-token-groups", SQUARE, False),
    ],
)
def test_stacked_experts(cpu, tmp_path, name, shape, halves, transposed):
    scheme = (FORMATS | STORAGES)[name][0]
    folders = write_stacked(tmp_path, name, scheme, shape, transposed=transposed, halves=halves)
    assert_same(cpu, *folders)
    assert read_codecs(cpu, folders[0]).keys() == {"gate", "up", "down"}


def test_stack_with_static_scales_rounds_its_activations(cpu, tmp_path):
    scheme = FORMATS["fp8-tensor"][0]
    quantised, floats = write_stacked(tmp_path, "fp8-tensor", scheme, SHAPE, transposed=True)
    assert "scale = static" in read_codecs(cpu, quantised)["down"]
    expected = cpu.reference().output(floats).astype(float)
    assert_close(cpu.output(quantised).astype(float), expected, LIMITS["e4m3"])


def test_square_stack_of_the_other_orientation_is_refused(cpu, tmp_path):
    scheme = FORMATS["fp8-channel"][0]
    folder = write_stacked(tmp_path, "fp8-channel", scheme, SQUARE, transposed=True)[0]
    SQUARE.write_config(folder, quantization_config=scheme)
    assert "cannot tell which rows" in cpu.refuse(folder)


def test_rules_that_differ_only_in_symmetry(cpu, tmp_path):
    scheme = GPTQ | {"dynamic": {".*experts": {"sym": True}, ".*proj": {"sym": False}}}
    assert_same(cpu, *write_mixed(tmp_path, scheme, "gptq-symmetric", "gptq"))


def test_stack_with_a_scale_for_each_expert_in_place_of_each_channel(cpu, tmp_path):
    scheme = STORAGES["modelopt-fp8-channel"][0]
    assert_same(cpu, *write_stacked(tmp_path, "fp8-tensor", scheme, SHAPE, transposed=True))
