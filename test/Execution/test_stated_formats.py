"""Without tensors, the experts get the format that the configuration states, or are refused."""

import json
import re

import pytest

from harness import FIXTURES, ROOT, Shape
from quantised import AUTO_ROUND, AWQ, FP8, FP8_BLOCK, GPTQ, INT8_TOKENS, NVFP4, W4, compressed
from sharded import plan

SHAPE = Shape(256, 256, 2, 2)
V4 = {"model_type": "deepseek_v4", "num_hash_layers": 0, "n_routed_experts": 2}
QWEN = {"model_type": "qwen3_5_moe"}
INT4 = compressed("pack", **W4)


def read_formats(cpu, model):
    """What follows `quantized` for each weight that has it."""
    layer = cpu(model, "--emit", "moe").stdout
    return dict(re.findall(r"moe.weight @(\w+) .* quantized (.*)", layer))


@pytest.mark.parametrize("name", ["transformers-fp4", "gptqmodel-v1-order", "gptqmodel-v2"])
def test_lone_config_gives_what_its_tensors_give(cpu, name):
    folder = FIXTURES / "quantised" / name / "model"
    formats = read_formats(cpu, folder)
    assert formats.keys() == {"gate", "up", "down"}
    assert read_formats(cpu, folder / "config.json") == formats


def test_only_routed_experts_are_fp4(cpu, tmp_path):
    config = SHAPE.write_config(tmp_path, **V4, expert_dtype="fp4", quantization_config=FP8_BLOCK)
    formats = read_formats(cpu, config)
    for name in ("gate", "up", "down"):
        assert re.match(r"<codes = e2m1, [^>]*group = 32>", formats[name])
        assert formats[name].endswith("inputs <codes = e4m3, group = 128>")
        assert re.match(r"<codes = e4m3, [^>]*group = 128, rows = 128>", formats[f"shared_{name}"])
    cpu.check(config, [5], dtype="f32")


def test_activation_order_runs_with_random_weights(cpu, tmp_path):
    config = SHAPE.write_config(tmp_path, quantization_config=GPTQ | {"desc_act": True})
    cpu.check(config, [5], *plan(2, 1, "local"), dtype="f32")


def targeting(*targets):
    return INT4 | {"config_groups": {"group_0": {"weights": W4, "targets": targets}}}


@pytest.mark.parametrize(
    ("scheme", "quantised"),
    [
        (targeting("Linear") | {"ignore": ["lm_head", "re:.*mlp.gate$"]}, "up shared_up"),
        (INT4 | {"ignore": [r"re:.*mlp\.(gate|up)_proj.*", "re:.*shared_expert.*"]}, "up"),
        (INT4 | {"ignore": [r"re:^(?!.*\.experts\.).*"]}, "up"),
        (INT4 | {"ignore": ["re:(?!.*language_model).*"]}, "up shared_up"),
        (INT4 | {"ignore": [r"re:model\.layers\.0\."]}, ""),
        (INT4 | {"ignore": [r"re:model\.layers\.[1-9]", "re:mlp"]}, "up shared_up"),
        (INT4 | {"ignore": ["model.language_model.layers.0.mlp.shared_expert.up_proj"]}, "up"),
        (targeting(r"re:.*experts\.\d+\.(?:gate|up|down)_proj$"), "up"),
        (FP8 | {"modules_to_not_convert": ["gate", "mlp.shared_expert_gate"]}, "up shared_up"),
        (FP8 | {"ignored_layers": ["model.layers.*.mlp.experts"]}, "shared_up"),
        (AWQ | {"modules_to_not_convert": ["shared_expert"]}, "up"),
        (GPTQ | {"dynamic": {"-:.*shared_expert.*": {}, "+:.*attn.*": {"bits": 8}}}, "up"),
        (NVFP4 | {"ignore": ["*.mlp.shared_expert*", "model.layers.00.*"]}, "up"),
        (NVFP4 | {"exclude_modules": ["model.language_model.layers.0.*"]}, ""),
        (AUTO_ROUND | {"extra_config": {r"shared_expert\.": {"bits": 16}}}, "up"),
        (AUTO_ROUND | {"block_name_to_quantize": "model.visual, mtp.layers"}, ""),
        (targeting("RoutedExperts"), "up"),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.shared_expert.up_proj"]]}, "shared_up"),
    ],
)
def test_lists_of_modules(cpu, tmp_path, scheme, quantised):
    formats = read_formats(cpu, SHAPE.write_config(tmp_path, **QWEN, quantization_config=scheme))
    assert formats.keys() & {"up", "shared_up"} == set(quantised.split())


@pytest.mark.parametrize(
    ("scheme", "group"),
    [
        *((FP8 | {"weight_block_size": [128, k]}, k) for k in (32, 96, 128, 256)),
        (FP8 | {"weight_block_size": [128, 1536]}, 768),
        (FP8 | {"weight_block_size": [128, 48]}, None),
        (FP8_BLOCK | {"dequantize": True}, None),
        (compressed("pack", INT8_TOKENS | {"strategy": None, "group_size": 64}, **W4), 64),
    ],
)
def test_activations_are_never_coarser_than_stated(cpu, tmp_path, scheme, group):
    formats = read_formats(cpu, SHAPE.write_config(tmp_path, quantization_config=scheme))
    for name in ("gate", "up", "down"):
        inputs = formats[name].partition(" inputs ")[2]
        assert inputs.endswith(f"group = {group}>") if group else not inputs


def test_compression_config_is_read(cpu, tmp_path):
    assert "int4" in read_formats(cpu, SHAPE.write_config(tmp_path, compression_config=INT4))["up"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expert_dtype": "fp4"}, "'expert_dtype' needs"),
        ({"expert_dtype": "nvfp4", "quantization_config": FP8_BLOCK}, "'expert_dtype' \"nvfp4\""),
        ({"quantization": {"bits": 4}}, "'quantization'"),
        ({"quantization_config": GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 3}}}}, "dynamic"),
        ({"quantization_config": INT4 | {"ignore": ["re:.*(?<!shared_)experts"]}}, "(?<!shared_)"),
        ({"quantization_config": INT4 | {"ignore": [3]}}, "a list of names"),
        (
            {
                "quantization_config": {"quant_method": "modelopt"},
                "text_config": {"quantization_config": INT4},
            },
            "modelopt",
        ),
    ],
)
def test_unread_format_is_refused(cpu, tmp_path, keys, message):
    assert message in cpu.refuse(SHAPE.write_config(tmp_path, **keys))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}),
        ("quantize_config.json", {"bits": 4}),
        ("quant_config.json", {"w_bit": 4}),
        ("quantization_config.json", AWQ),
    ],
)
def test_format_in_a_side_file_is_refused(cpu, tmp_path, file, content):
    for path in (FIXTURES / "qwen3_moe" / "model").iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / file).write_text(json.dumps(content))
    for model in (tmp_path, tmp_path / "config.json"):
        assert file in cpu.refuse(model)


def test_quantised_attention_cache_changes_nothing(cpu, tmp_path):
    content = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))
    assert not read_formats(cpu, SHAPE.write_config(tmp_path))


def test_a_layers_number_is_no_prefix_of_another(cpu, tmp_path):
    scheme = NVFP4 | {"ignore": ["model.layers.1.*"]}
    config = SHAPE.write_config(tmp_path, num_hidden_layers=11, quantization_config=scheme)
    for layer, is_quantised in (1, False), (10, True):
        assert (
            "quantized" in cpu(config, "--layer", layer, "--emit", "moe").stdout
        ) == is_quantised


@pytest.mark.parametrize("pattern", ["(a*)*" * 40 + "b", "(a?){30000}", "(" * 999, "(?=(?=a))"])
def test_hostile_pattern_ends_quickly(cpu, tmp_path, pattern):
    config = SHAPE.write_config(tmp_path, quantization_config=INT4 | {"ignore": [f"re:{pattern}"]})
    is_plain = pattern.endswith("b")
    result = cpu(config, "--emit", "moe", status=0 if is_plain else 1)
    assert "quantized" in result.stdout if is_plain else "from the pattern" in result.stderr


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        (None, {"quant_method": "?"}),
        ("modelopt", NVFP4 | {"quant_algo": "?"}),
        ("compressed-tensors", INT4 | {"format": "?"}),
        ("gptq", GPTQ | {"checkpoint_format": "?"}),
        ("auto-round", AUTO_ROUND | {"packing_format": "?"}),
    ],
)
def test_manual_lists_every_format(cpu, tmp_path, method, changes):
    """A refusal lists what would have been read."""
    message = cpu.refuse(SHAPE.write_config(tmp_path, quantization_config=changes))
    manual = (ROOT / "docs/models.md").read_text()
    table = manual[manual.index("| `quant_method` |") :].partition("\n\n")[0]
    listed, current = {None: set()}, None
    for line in table.splitlines()[2:]:
        methods, varieties = (re.findall("`(.*?)`", cell) for cell in line.split("|")[1:3])
        listed[None].update(methods)
        current = methods[0] if methods else current
        listed.setdefault(current, set()).update(varieties)
    assert listed[method] == set(json.loads(message.partition("expected one of ")[2]))
