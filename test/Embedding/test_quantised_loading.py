"""`from_pretrained` keeps the experts of compressed-tensors, GPTQ and AWQ quantised."""

import copy
import functools
import hashlib
import json
import pickle
import re
import shutil
import warnings
from functools import partial

import accelerate
import peft
import pytest
import torch
from compressed_tensors.offload import offload_module
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
)
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_auto_round import AutoRoundQuantizer
from transformers.quantizers.quantizer_awq import AwqQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_gptq import GptqHfQuantizer

import checkpoints
from checkpoints import FORMATS, LAYERS, Checkpoint
from harness import FIXTURES, LIMITS, Case, assert_close
from moe_mlir import MoeError
from moe_mlir.transformers import replace_blocks
from tiny_models import IDS, REST, assert_alike, assert_near, count_kernels, get_block

pytestmark = [
    pytest.mark.filterwarnings("error:moe_mlir leaves"),
    pytest.mark.filterwarnings("error:transformers keeps"),
]

#: The layers that only `Layer.from_checkpoint` loads, and why.
REFUSED = {
    "auto-round-gptq": "it has dropped",
    "auto-round-zeros": "it has dropped",
    "compressed-int4-fp8": "weights.num_bits = 4",
    "compressed-mxfp4": "weights.scale_dtype = torch.uint8",
    "compressed-mxfp8": "weights.scale_dtype = torch.uint8",
    "compressed-nvfp4": "weights.strategy = tensor_group",
    "modelopt-fp8": "does not know the quant_method modelopt",
    "modelopt-nvfp4": "does not know the quant_method modelopt",
}
PACKED_BY_LIBRARIES = sorted(
    path.name
    for path in (FIXTURES / "quantised").iterdir()
    if "transformers" not in path.name and path.name not in REFUSED
)
GROUP = "config_groups.group_0"
HUB_NAME = "example/moe"


@pytest.fixture(autouse=True)
def _without_libraries(monkeypatch):
    """Those of GPTQ, AWQ and AutoRound take the linear modules. No checkpoint quantises any."""
    steps = "_process_model_before_weight_loading", "_process_model_after_weight_loading"
    for kind in (GptqHfQuantizer, AwqQuantizer, AutoRoundQuantizer):
        for name in ("__init__", "validate_environment", *steps):
            monkeypatch.setattr(kind, name, getattr(HfQuantizer, name))
    with torch.no_grad():
        yield


class Pair:
    """A quantised checkpoint, and one of the same weights in float32."""

    def __init__(self, folder):
        self.model, self.exact = folder / "model", folder / "exact"

    def configure(self, settings):
        """Takes keys of the quantisation config, with dots between their levels."""
        config = json.loads((self.model / "config.json").read_text())
        for path, value in settings.items():
            *levels, key = path.split(".")
            functools.reduce(dict.get, levels, config["quantization_config"])[key] = value
        (self.model / "config.json").write_text(json.dumps(config))
        return self

    def redraw(self, pattern, draw=None):
        """Gives the matching modules another format, or floats."""
        stored, exact = read(self.model), read(self.exact)
        for name in [key.removesuffix("weight") for key in exact if re.search(pattern, key)]:
            parts = {"weight": exact[f"{name}weight"]}
            if draw:
                parts, exact[f"{name}weight"] = draw(*parts["weight"].shape)
            stored = {key: tensor for key, tensor in stored.items() if not key.startswith(name)}
            stored |= {name + suffix: tensor for suffix, tensor in parts.items()}
        for tensors, folder in ((stored, self.model), (exact, self.exact)):
            checkpoints.save(tensors, json.loads((folder / "config.json").read_text()), folder)
        return self

    def load_exact(self):
        return load(self.exact, "eager")


def read(folder):
    return {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}


def load(folder, implementation="moe_mlir", dtype=torch.float32, **keywords):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation=implementation, **keywords
    )


def widen(model):
    """transformers converts no tensor of a quantised model that it renames or expands."""
    return torch.nn.Module.float(model)


@pytest.fixture(scope="module")
def write_once(tmp_path_factory):
    @functools.cache
    def write(checkpoint):
        checkpoint.write(folder := tmp_path_factory.mktemp(str(checkpoint)))
        return folder

    return write


@pytest.fixture
def write(write_once, tmp_path):
    def write(format, family="qwen3_moe"):
        return Pair(shutil.copytree(write_once(Checkpoint(family, format)), tmp_path / "pair"))

    return write


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert actual[key].shape == tensor.shape, key
        assert torch.equal(actual[key].double(), tensor.double()), key
        assert ".experts." not in key or actual[key].dtype == tensor.dtype, key


def count_bytes(tensors):
    return sum(tensor.nbytes for key, tensor in tensors.items() if ".experts." in key)


def load_layer(name, **keywords):
    case = Case(FIXTURES / "quantised" / name)
    config = AutoConfig.from_pretrained(case.model)
    config.update(REST)
    config.quantization_config.get("ignore", []).extend(["re:.*self_attn", "lm_head"])
    model = load(case.model, config=config, **keywords)
    return case, model, torch.from_numpy(case.input)[None].to(model.device, model.dtype)


@pytest.mark.parametrize("name", PACKED_BY_LIBRARIES)
def test_layers_that_the_methods_libraries_have_packed(name, tmp_path):
    case, model, tokens = load_layer(name)
    for implementation, kernels in (("moe_mlir", {"experts": 1}), ("eager", {})):
        model.set_experts_implementation(implementation)
        with count_kernels() as calls:
            assert_close(get_block(model, 0)(tokens)[0].numpy(), case.expected, LIMITS["f32"])
        assert calls == kernels
    model.save_pretrained(tmp_path)
    saved = {key: tensor for key, tensor in read(tmp_path).items() if ".mlp." in key}
    assert_same_tensors(saved, read(case.model))


@pytest.mark.parametrize("name", REFUSED)
def test_layers_that_transformers_would_misread_are_refused(name):
    with pytest.raises(MoeError, match=REFUSED[name]):
        load_layer(name)


@pytest.mark.parametrize(
    ("name", "rounding"),
    [
        ("compressed-fp8-block", "e4m3"),
        ("compressed-fp8-tensor", "e4m3"),
        ("compressed-int8", "int8"),
        ("compressed-int4", "bf16"),
        ("gptqmodel-v1-order", "bf16"),
    ],
)
def test_tokens_of_16_bits(name, rounding, device):
    case, model, tokens = load_layer(name, dtype=torch.bfloat16, device_map=device)
    with count_kernels() as calls:
        actual = get_block(model, 0)(tokens)[0].float().cpu().numpy()
    assert calls == {"experts": 1}
    assert_close(actual, case.expected, LIMITS[rounding])


def test_static_scales_clip_the_activations():
    _, model, tokens = load_layer("compressed-fp8-tensor", dtype=torch.bfloat16)
    before = get_block(model, 0)(tokens).norm()
    get_block(model, 0).experts.down_proj_input_scale /= 2**16
    assert get_block(model, 0)(tokens).norm() < before / 100


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen3_moe", "w4a16"),
        ("qwen3_moe", "fp8-channel"),
        ("mixtral", "int8"),
        ("glm4_moe", "w4a16-zeros"),
        ("mixtral", "gptq-reordered"),
        ("qwen2_moe", "awq"),
    ],
)
def test_models_stay_quantised_and_are_saved_as_they_came(write, family, format, tmp_path):
    pair = write(format, family)
    model, report = load(pair.model, output_loading_info=True)
    assert not any(report.values())
    assert_alike(widen(model), exact := pair.load_exact(), experts=LAYERS)
    assert count_bytes(model.state_dict()) <= count_bytes(read(pair.model))
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(pair.model))
    assert_alike(widen(load(tmp_path / "saved")), exact, experts=LAYERS)


@pytest.mark.parametrize("format", ["w4a16", "int8", "gptq-reordered"])
def test_models_are_copied_converted_and_loaded(write, format, tmp_path):
    pair = write(format)
    model, exact = load(pair.model), pair.load_exact()
    assert_alike(model, exact, experts=LAYERS)
    assert_alike(copy.deepcopy(model), exact, experts=LAYERS)
    torch.save(model, tmp_path / "model.pt")
    assert_alike(torch.load(tmp_path / "model.pt", weights_only=False), exact, experts=LAYERS)
    assert replace_blocks(model, device="cpu") == LAYERS

    experts = get_block(model).experts
    saved = copy.deepcopy(experts.state_dict())
    torch.testing.assert_close(experts.half().to("cpu").state_dict(), saved, rtol=0, atol=0)
    assert_alike(model, exact, experts=LAYERS)
    experts.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in saved.items()})
    assert not get_block(model)(torch.randn(1, 3, checkpoints.HIDDEN)).any()
    experts.load_state_dict(saved)
    assert_alike(model, exact, experts=LAYERS)


@pytest.mark.parametrize("format", ["w4a16", "fp8-channel"])
def test_gradients_pass_through_the_experts(write, format):
    pair = write(format)
    models = load(pair.model), pair.load_exact()
    tokens = torch.randn(1, 3, checkpoints.HIDDEN)
    assert_alike(*models, experts=LAYERS)
    with torch.enable_grad():
        for model in models:
            model(IDS, labels=IDS).loss.backward()
        assert_near(*(model.model.embed_tokens.weight.grad for model in models))
        differentiate = torch.func.grad(lambda x, block: block(x).square().sum())
        assert_near(*(differentiate(tokens, get_block(model)) for model in models))
    assert count_bytes(models[0].state_dict()) <= count_bytes(read(pair.model))


def test_an_adapter_on_quantised_experts_is_refused(write):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(load(write("int8").model), config)
    with pytest.raises(MoeError, match=r"no adapter.*dequantize=True"):
        model(IDS)


@pytest.mark.parametrize("format", ["w4a16", "fp8-channel"])
def test_experts_may_be_offloaded_or_in_one_graph(write, format):
    pair = write(format)
    model, exact = load(pair.model), pair.load_exact()
    accelerate.cpu_offload(get_block(model, 0), execution_device=torch.device("cpu"))
    for _ in range(2):
        assert_alike(model, exact, experts=LAYERS)
    tokens = torch.randn(1, 3, checkpoints.HIDDEN)
    compiled = torch.compile(get_block(model), fullgraph=True, backend="aot_eager")
    assert_near(compiled(tokens), get_block(exact)(tokens))


def test_other_modules_stay_with_the_library_and_are_saved_compressed(write, tmp_path):
    pair = write("w4a16").redraw(r"self_attn\.\w_proj", FORMATS["w4a16"][0])
    model, exact = load(pair.configure({"ignore": ["lm_head"]}).model), pair.load_exact()
    assert_alike(pickle.loads(pickle.dumps(model)), exact, experts=LAYERS)
    assert_alike(model, exact, experts=LAYERS)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(pair.model))
    assert_alike(model, exact, experts=LAYERS)
    assert_alike(load(tmp_path / "saved"), exact, experts=LAYERS)
    stock = load(tmp_path / "saved", "eager", torch.bfloat16)(IDS).logits[0].float()
    assert_close(stock.numpy(), exact(IDS).logits[0].numpy(), LIMITS["bf16"])


def test_int8_that_the_library_has_expanded_to_bfloat16_is_saved_exactly(write, tmp_path):
    pair = write("int8").redraw(r"self_attn\.\w_proj", FORMATS["int8"][0])
    model = load(pair.configure({"ignore": ["lm_head"]}).model, dtype=torch.bfloat16)
    before = model(IDS).logits
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(pair.model))
    assert torch.equal(model(IDS).logits, before)


def test_modules_that_gptqmodel_has_rewritten_are_saved_as_they_came(write, tmp_path, monkeypatch):
    name, draw = "model.layers.0.self_attn.o_proj", checkpoints.draw_gptq

    def replace(_, model, **kwargs):
        model.set_submodule(name, linear := torch.nn.Module())
        for suffix, tensor in draw(checkpoints.HIDDEN, checkpoints.HIDDEN)[0].items():
            linear.register_buffer(suffix, tensor)

    def rewrite(_, model):
        model.get_submodule(name).qzeros += 0x11111111

    monkeypatch.setattr(GptqHfQuantizer, "_process_model_before_weight_loading", replace)
    monkeypatch.setattr(GptqHfQuantizer, "_process_model_after_weight_loading", rewrite)
    pair = write("gptq").redraw(name, draw)
    model = load(pair.model)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(pair.model))
    model.load_state_dict({f"{name}.scales": model.get_submodule(name).scales * 2}, strict=False)
    with pytest.raises(MoeError, match=f"cannot save '{name}'"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("format", ["w4a16", "int8", "gptq"])
def test_a_layer_may_be_floats(write, format, tmp_path):
    pair = write(format).redraw(r"layers\.0\.mlp\.experts")
    if format == "gptq":
        pair.configure({"dynamic": {r"-:model\.layers\.0\.": {}}})
    else:
        pair.configure({"ignore": [r"re:(?!model\.layers\.1\.mlp\.experts)"]})
    assert_alike(model := load(pair.model), pair.load_exact(), experts=LAYERS)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(pair.model))


def test_each_layer_has_the_group_that_targets_it(write, tmp_path):
    draw = partial(checkpoints.draw_fp8, block=(0, 0))
    pair = write("w4a16").redraw(r"layers\.1\.mlp\.experts", draw)
    weights = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    group = {"targets": [r"re:.*1\.mlp.*proj"], "weights": weights, "format": "float-quantized"}
    model = load(pair.configure({"config_groups.group_1": group}).model)
    assert_alike(model, pair.load_exact(), experts=LAYERS)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read(tmp_path / "saved"), read(pair.model))


def test_floats_on_request_and_where_there_is_no_kernel(write):
    pair = write("fp8-channel").configure({f"{GROUP}.input_activations.num_bits": 4})
    stock = widen(load(pair.model, "eager"))
    with pytest.warns(
        UserWarning, match="as floats; .* no kernel for input_activations.num_bits = 4"
    ):
        assert_alike(widen(load(pair.model)), stock, experts=LAYERS)
    pair.configure({f"{GROUP}.input_activations": None})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        model = load(pair.model, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert_alike(widen(model), stock, experts=LAYERS)
    # As later versions of the library leave every module that they have expanded.
    offload_module(get_block(model).experts, "cpu", "cpu")
    assert_alike(model, stock, experts=LAYERS)


FIRST = r"'model\.layers\.0\.mlp\.experts\.0\.gate_proj"


@pytest.mark.parametrize(
    ("format", "settings", "message"),
    [
        ("w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "its transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "its sparsity_config"),
        ("int8", {"ignore": ["re:.*"]}, f"{FIRST}' is quantised, but targets and ignore"),
        ("w4a16", {f"{GROUP}.weights.symmetric": False}, f"no {FIRST}.weight_zero_point"),
        ("w4a16", {"ignore": []}, "has 'model.layers.0.self_attn.q_proj' as floats"),
        ("int8", {f"{GROUP}.weights.symmetric": False}, "weights.symmetric = False"),
        ("int8", {f"{GROUP}.input_activations.symmetric": False}, "input_activations.symmetric"),
        ("int8", {f"{GROUP}.output_activations": {"num_bits": 8}}, "output_activations"),
        ("gptq", {"bits": 2}, "bits = 2"),
        ("gptq", {"group_size": 128}, "scales"),
        ("gptq", {"checkpoint_format": "marlin"}, "format = marlin"),
        ("gptq", {"dynamic": {"+:.*gate_proj": {"sym": False}}}, f"{FIRST}' its own sym"),
        ("gptq", {"dynamic": {"-:.*experts": {}}}, "dynamic leaves it out"),
        ("gptq", {"rotation": "hadamard"}, "its rotation"),
        ("ct-mxfp8", {"format": "float-quantized"}, "weights.scale_dtype = torch.uint8"),
        ("modelopt-fp8", {}, "does not know the quant_method modelopt"),
        (
            "modelopt-fp8",
            {"quant_method": "fp8", "moe_quant_algo": "NVFP4"},
            "moe_quant_algo NVFP4",
        ),
        ("awq", {"version": "gemv"}, "format = gemv"),
        ("awq", {"zero_point": False}, "zero_point = False"),
    ],
)
def test_settings_are_refused_by_name_before_loading(write, format, settings, message, monkeypatch):
    pair = write(format).configure(settings)
    monkeypatch.delattr("transformers.PreTrainedModel._load_pretrained_model")
    with pytest.raises(MoeError, match=message):
        load(pair.model)


@pytest.mark.parametrize(
    ("pattern", "draw", "message"),
    [
        (r"experts\.3\.down_proj", None, "only some projections of 'model.layers.0.mlp.experts'"),
        (r"mlp\.gate\.", checkpoints.draw_gptq, "has 'model.layers.0.mlp.gate' as quantised"),
    ],
)
def test_tensors_that_would_be_lost_are_refused(write, pattern, draw, message):
    with pytest.raises(MoeError, match=message):
        load(write("gptq").redraw(pattern, draw).model)


@pytest.mark.parametrize(
    ("format", "message"),
    [("modelopt-fp8", "quant_method modelopt"), ("ct-nvfp4", "global scales")],
)
def test_models_that_transformers_has_misread_are_refused(write, format, message):
    model = load(write(format).model, "eager")
    with pytest.raises(MoeError, match=message):
        replace_blocks(model)
    with pytest.raises(MoeError, match=message):
        model.set_experts_implementation("moe_mlir")


def drop_format(folder):
    """ModelOpt may state it in a file of its own, which transformers does not read or fetch."""
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_scales_that_the_config_does_not_state_are_not_dropped(write):
    folder = drop_format(write("modelopt-fp8").model)
    with pytest.raises(MoeError, match=r"dropped '.*experts\.0\.down_proj\.weight_scale'"):
        load(folder)
    side_file = folder / "hf_quant_config.json"
    side_file.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(MoeError, match=r"ignores the format FP8 that '.*hf_quant_config\.json'"):
        replace_blocks(load(folder, "eager"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts a folder into the Hub's default cache, as a commit of `HUB_NAME`. Nothing is fetched."""
    root = tmp_path / "hub"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root))

    def add(folder, branch="main", root=root):
        repository = root / f"models--{HUB_NAME.replace('/', '--')}"
        commit = hashlib.sha1(branch.encode()).hexdigest()
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)

    return add


def add_index(folder):
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("format", "family", "has_index"),
    [("modelopt-fp8", "qwen3_moe", False), ("nvfp4", "mixtral", True)],
)
def test_scales_in_the_cache_of_the_hub_are_not_dropped(write, cache, format, family, has_index):
    pair = write(format, family)
    if has_index:
        add_index(pair.model)
    cache(pair.exact)
    cache(drop_format(pair.model), "quantised")
    model = load(HUB_NAME, "eager", revision="quantised", ignore_mismatched_sizes=True)
    message = r"dropped '.*experts\.0\.\w+\.weight_scale', whose format config.json does not"
    with pytest.raises(MoeError, match=message):
        replace_blocks(model)
    with pytest.raises(MoeError, match=message):
        model.set_experts_implementation("moe_mlir")
    assert replace_blocks(load(HUB_NAME, "eager")) == LAYERS


@pytest.mark.parametrize("format", ["modelopt-fp8", "int8"])
def test_values_without_scales_are_refused_if_their_files_are_lost(write, cache, tmp_path, format):
    cache(drop_format(write(format).model), root=tmp_path / "elsewhere")
    model = load(HUB_NAME, "eager", torch.bfloat16, cache_dir=tmp_path / "elsewhere")
    with pytest.raises(MoeError, match=r"experts\.gate_up_proj' holds values of 8 bits without"):
        replace_blocks(model)


def test_scales_that_are_applied_or_of_other_layers_are_no_obstacle(write, cache):
    pair = write("fp8-block")
    cache(pair.model, "expanded")
    extra = ["mtp.layers.0.mlp.experts.0", f"model.layers.{LAYERS}.mlp.experts.0"]
    scales = {f"{name}.down_proj.weight_scale": torch.ones(()) for name in extra}
    config = json.loads((pair.exact / "config.json").read_text())
    checkpoints.save(read(pair.exact) | scales, config, pair.exact)
    cache(pair.exact)
    expand = {"quantization_config": FineGrainedFP8Config(dequantize=True)}
    assert replace_blocks(widen(load(HUB_NAME, "eager", revision="expanded", **expand))) == LAYERS
    assert replace_blocks(load(HUB_NAME, "eager")) == LAYERS


def test_mxfp8_is_read_in_place(write, monkeypatch):
    def draw(rows, columns):
        tensors, weights = checkpoints.draw_mxfp8(rows, columns)
        return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}, weights

    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    settings["modules_to_not_convert"] = [".*self_attn", "lm_head"]
    pair = write("fp8-block").redraw(r"\.experts\.", draw).configure(settings)
    # It would expand the experts where there is no GPU.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model, tokens = load(pair.model), torch.randn(1, 3, checkpoints.HIDDEN)
    assert get_block(model).experts.down_proj.dtype is torch.float8_e4m3fn
    with count_kernels() as calls:
        assert_near(get_block(model)(tokens), get_block(pair.load_exact())(tokens))
    assert calls == {"experts": 1}


def test_a_gate_and_its_up_projection_must_have_one_order(write):
    pair = write("gptq-reordered").redraw(r"experts\.3\.up_proj", checkpoints.draw_gptq)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        load(pair.model)
