"""Every MoE model of the installed transformers, beside our layer. A new type joins by itself."""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.configuration_auto import model_type_to_module_name

from harness import FIXTURE_NAMES, ROOT, assert_close
from moe_mlir import Layer, MoeError
from moe_mlir.transformers import replace_blocks
from tiny_models import OPTIONS, count_kernels

FAMILIES = json.loads((ROOT / "lib/Runtime/Model/Families.json").read_text())
EXPERT_COUNT = re.compile(r"(num|n)_(local_|routed_)?experts$")
#: They have such a key, but no layer in which a router chooses for a decoder's tokens.
OTHERS = {"vitpose_backbone", "qwen3_omni_moe_talker_text"}
#: Each that a configuration has. The hidden size and the settings of routing stay as they are.
SMALL = {
    "num_hidden_layers": 4,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "shared_intermediate_size": 16,
    "share_expert_dim": 16,
    "expert_ffn_hidden_size": 8,
    "zero_expert_num": 8,
    "num_layers": 2,
    "vocab_size": 16,
    "pad_token_id": 0,
}
#: What has no default, or one that would hide a mistake.
GIVEN = {
    "axk2": {"n_group": 4, "topk_group": 3},
    "cohere2_moe": {"num_shared_experts": 2},
    "dbrx": {
        "n_layers": 2,
        "ffn_config": {"ffn_hidden_size": 8, "moe_top_k": 2},
        "attn_config": {"rope_theta": 1e4},
    },
    "deepseek_ocr2_text": {"num_experts_per_tok": 3, "mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "deepseek_v2": {"num_experts_per_tok": 3},
    "diffusion_gemma_text": {"top_k_experts": 3},
    "dots1": {"num_experts_per_tok": 3, "n_shared_experts": 2},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [8, 4]},
    "gemma4_text": {"top_k_experts": 3, "enable_moe_block": True},
    "hunyuan_v1_moe": {"num_experts": 16, "moe_topk": 3, "head_dim": 8},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv"] * 4},
    "qwen4_exp_text": {"num_hidden_layers": 3},
    "mistral4": {"n_group": 4, "topk_group": 2},
    "step3p5": {"swiglu_limits": [0, 0, 0, 1.5], "swiglu_limits_shared": [0, 0, 0, 2.5]},
}


def list_fields(model_type):
    return inspect.signature(CONFIG_MAPPING[model_type]).parameters


def list_types():
    """Importing every model's configuration would take long."""
    models = Path(transformers.__file__).parent / "models"
    files = models.glob("*/configuration_*.py")
    with_experts = {path.parent.name for path in files if "_experts" in path.read_text()}
    return [
        name
        for name in sorted(CONFIG_MAPPING.keys())
        if model_type_to_module_name(name) in with_experts
        and name not in OTHERS
        and (any(map(EXPERT_COUNT.search, list_fields(name))) or "ffn_config" in list_fields(name))
    ]


def is_refused(model_type):
    entry = FAMILIES.get(model_type, {})
    return "refused" in entry or ("like" in entry and is_refused(entry["like"]))


TYPES = [name for name in list_types() if not is_refused(name)]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def make_config(model_type):
    fields = list_fields(model_type)
    settings = {key: value for key, value in SMALL.items() if key in fields}
    settings |= {key: 16 for key in fields if EXPERT_COUNT.search(key)}
    return CONFIG_MAPPING[model_type](**settings | GIVEN.get(model_type, {}))


def make_model(config):
    """Returns it with only one decoder layer left, the last MoE layer, and that one's number."""
    package = config.__module__.replace("configuration_", "modeling_")
    for kind in vars(importlib.import_module(package)).values():
        if not (inspect.isclass(kind) and issubclass(kind, PreTrainedModel)):
            continue
        if kind.config_class is type(config) and re.search(r"(?<!Trained)Model$", kind.__name__):
            break
    config._experts_implementation = "eager"
    with torch.device("meta"):
        model = kind(config).eval()
    if not hasattr(model, "layers"):
        vars(model)["layers"] = model.blocks
    number = max(n for n, layer in enumerate(model.layers) if find_parts(layer))
    for other in set(range(len(model.layers))) - {number}:
        model.layers[other] = torch.nn.Identity()
    torch.manual_seed(0)
    for part in find_parts(model.layers[number]).values():
        for name, tensor in part.to_empty(device="cpu").state_dict().items():
            # The experts' inputs are large enough to reach most limits.
            spread = 3 if "expert" in name else 1
            tensor.copy_(spread * torch.randn(tensor.shape) / max(tensor.shape) ** 0.5)
    return model, number


def is_block(module):
    """JetMoE's attention has experts too."""
    has_experts = any(hasattr(module, name) for name in ("experts", "text_moe", "router"))
    return has_experts and "Attention" not in type(module).__name__


def find_parts(layer):
    """The modules that make up the MoE layer. Gemma has no block around them."""
    if hasattr(layer, "experts"):
        names = ["router", "experts", "pre_feedforward_layernorm_2"]
    else:
        names = [name for name, child in layer.named_children() if is_block(child)]
    if names and getattr(layer, "shared_mlp", None):
        names.append("shared_mlp")
    return {name: getattr(layer, name) for name in names}


def apply_stock(parts, tokens):
    if "router" in parts:
        _, weights, ids = parts["router"](tokens)
        return parts["experts"](parts["pre_feedforward_layernorm_2"](tokens), ids, weights)
    outputs = [part(tokens[None]) for part in parts.values()]
    return sum((o[0] if isinstance(o, tuple) else o).reshape(tokens.shape) for o in outputs)


def test_the_walk_finds_the_models():
    assert {"mixtral", "deepseek_v3", "gemma4_text", "step3p5"} <= set(TYPES)


def compare_with_stock(moe_run, tmp_path, model_type, apply, *options):
    model, number = make_model(make_config(model_type))
    parts = find_parts(model.layers[number])
    tensors = {
        f"{'blocks' if hasattr(model, 'blocks') else 'layers'}.{number}.{name}.{key}": tensor
        for name, part in parts.items()
        for key, tensor in part.state_dict().items()
    }
    folder = tmp_path / "model"
    model.config.save_pretrained(folder)
    tokens = torch.randn(9, model.config.hidden_size)
    expected = apply(parts, tokens).numpy()
    # As transformers keeps them, and as it saves them.
    for named in (tensors, revert_weight_conversion(model, dict(tensors))):
        save_file({key: t.contiguous() for key, t in named.items()}, folder / "model.safetensors")
        actual = moe_run.apply(tokens, folder, "--layer", number, "--dtype", "f32", *options)
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("model_type", TYPES)
def test_layer_is_that_of_transformers(moe_run, tmp_path, model_type):
    compare_with_stock(moe_run.reference(), tmp_path, model_type, apply_stock)


@pytest.mark.parametrize("options", [["--check"], ["--ranks=2", "--parallel=ep"]], ids=str)
def test_experts_of_images(moe_run, tmp_path, options):
    def apply_to_images(parts, tokens):
        return parts["mlp"](tokens[None], torch.ones(1, len(tokens), dtype=torch.int32))[0][0]

    families = tmp_path / "images.json"
    families.write_text('{"ernie4_5_vl_moe_text": {"like": "ernie4_5_vl_moe_images"}}')
    options = ["--target=cpu", "--families", families, *options]
    compare_with_stock(moe_run, tmp_path, "ernie4_5_vl_moe_text", apply_to_images, *options)


@pytest.mark.parametrize(("like", "own", "other"), [("", 0, "an image"), ("_images", 2, "text")])
def test_tokens_of_the_other_layer_are_refused(moe_run, tmp_path, like, own, other):
    make_config("ernie4_5_vl_moe_text").save_pretrained(tmp_path)
    families, inputs = tmp_path / "families.json", tmp_path / "inputs.safetensors"
    families.write_text(json.dumps({"ernie4_5_vl_moe_text": {"like": f"ernie4_5_vl_moe{like}"}}))
    options = [tmp_path / "config.json", "--families", families, "--input", inputs]
    tensors = {"hidden_states": torch.ones(3, 2560), "moe_mm_token_type_ids": torch.full([3], own)}
    save_file(tensors, inputs)
    assert "not using" not in moe_run.reference()(*options).stderr
    tensors["moe_mm_token_type_ids"][1] = not own
    save_file(tensors, inputs)
    assert f"token 1 is of {other}" in moe_run.reference().refuse(*options)


@pytest.mark.parametrize("model_type", TYPES)
def test_defaults_are_those_of_transformers(moe_run, tmp_path, model_type):
    fields = list_fields(model_type)
    given = {
        key: 16
        for key, field in fields.items()
        if field.default is None and (EXPERT_COUNT.search(key) or key == "moe_intermediate_size")
    } | GIVEN.get(model_type, {})
    if "mlp_layer_types" in given or "swiglu_limits" in given or model_type == "nemotron_h":
        given |= {"num_hidden_layers": 4}
    config = CONFIG_MAPPING[model_type](**given)
    if model_type == "nemotron_h":
        given["layers_block_type"] = config.layers_block_type
    # transformers builds no MTP layer from its default, so only a stated count tells of any.
    if count := getattr(config, "num_nextn_predict_layers", 0):
        given["num_nextn_predict_layers"] = count
    path = tmp_path / "config.json"
    seen = []
    for text in (json.dumps(given | {"model_type": model_type}), config.to_json_string(False)):
        path.write_text(text)
        seen.append((moe_run(path, "--emit", "moe").stdout, moe_run.refuse(path, "--layer", 999)))
    assert seen[0] == seen[1]


#: Their blocks have another form, or take a further input.
NOT_WHOLE = {"dbrx", "ernie4_5_vl_moe_text", "jetmoe", "zaya"}


@pytest.mark.parametrize("model_type", sorted(NOT_WHOLE - {"zaya"}))
def test_block_of_another_form_is_refused(model_type):
    with pytest.raises(MoeError, match=r"no MoE block to replace|would never call"):
        replace_blocks(make_model(make_config(model_type))[0], options=OPTIONS)


def test_router_with_a_state(moe_run, tmp_path):
    model, number = make_model(make_config("zaya"))
    block = model.layers[number].mlp
    tokens, states = torch.randn(1, 40, 2048), torch.randn(1, 40, 256)
    for name, tensor in block.gate.router_mlp.named_parameters():
        tensor *= 0 if name.endswith("bias") else 3
    # Half of the tokens skip the experts.
    scores = block.gate(tokens, states)[0].softmax(-1)
    block.gate.balancing_biases.zero_()[-1] = (scores[:, :-1].amax(1) - scores[:, -1]).quantile(0.5)
    expected = block(tokens, states)
    assert 0 < (expected[0] == 0).all(-1).sum() < 40
    model.config.save_pretrained(tmp_path)
    tensors = {f"layers.{number}.mlp.{key}": value for key, value in block.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    layer = Layer.from_checkpoint(tmp_path, number, dtype=torch.float32, options=OPTIONS)
    torch.testing.assert_close(tuple(layer(tokens, states)), expected, atol=1e-4, rtol=1e-4)

    assert replace_blocks(model, options=OPTIONS) == 1
    with count_kernels() as calls:
        torch.testing.assert_close(block(tokens, states), expected, atol=1e-4, rtol=1e-4)
    assert calls == {"experts": 1}


@pytest.mark.parametrize(
    "model_type",
    [
        name
        for name in sorted(set(TYPES) - NOT_WHOLE)
        if name.removesuffix("_text") not in FIXTURE_NAMES and "gemma" not in name
    ],
)
def test_replaced_block(model_type):
    """Those with fixtures are tested as whole models."""
    model, number = make_model(make_config(model_type))
    block = next(iter(find_parts(model.layers[number]).values()))
    tokens = torch.randn(2, 5, model.config.hidden_size)
    expected = block(tokens)
    assert replace_blocks(model, options=OPTIONS) == 1
    with count_kernels() as calls:
        actual = block(tokens)
    assert calls == {"block": 1}
    assert type(actual) is type(expected)
    if isinstance(actual, tuple):
        actual, expected = actual[0], expected[0]
    assert actual.shape == expected.shape
    assert_close(actual.flatten(0, 1).numpy(), expected.flatten(0, 1).numpy(), 1e-5)
