"""Quantised transformers models stay quantised, and run our kernels or are refused by name."""

import copy
from types import SimpleNamespace

import accelerate
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config
from transformers.integrations import finegrained_fp8, hub_kernels, mxfp4
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from harness import FIXTURES, LIMITS, Case, assert_close
from moe_mlir import MoeError
from moe_mlir.transformers import replace_blocks
from tiny_models import (
    LAYERS,
    REST,
    assert_alike,
    assert_near,
    count_kernels,
    get_block,
    make_model,
)

pytestmark = pytest.mark.filterwarnings("error:moe_mlir leaves")

FOUR_BITS = ["fp4", "mxfp4"]


@pytest.fixture(autouse=True)
def _as_with_a_gpu(monkeypatch):
    """transformers expands fp8 where there is none."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    with torch.no_grad():
        yield


def get_case(name):
    return Case(FIXTURES / "quantised" / f"transformers-{name}")


def load(name, implementation="moe_mlir", dtype=torch.float32, **keywords):
    folder = get_case(name).model
    config = AutoConfig.from_pretrained(folder)
    config.update(REST)
    # Its attention would need Triton's kernels.
    config.quantization_config["modules_to_not_convert"] = [r".*self_attn", "lm_head"]
    return AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, experts_implementation=implementation, **keywords
    )


def run_block(model, name):
    tokens = torch.from_numpy(get_case(name).input)[None].to(model.device, model.dtype)
    with count_kernels() as calls:
        output = get_block(model, 0)(tokens)
    assert calls == {"experts": 1}
    return (output[0] if isinstance(output, tuple) else output)[0].float().cpu().numpy()


def assert_right(model, name, limit=LIMITS["f32"]):
    assert_close(run_block(model, name), get_case(name).expected, limit)


def get_matrices(model):
    """As bytes, which torch can compare."""
    tensors = get_block(model, 0).experts.state_dict()
    return {name: tensor.view(torch.uint8).clone() for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["fp8", "fp8-ue8m0", *FOUR_BITS])
def test_experts_stay_quantised(name):
    model = load(name)
    matrices, size = get_matrices(model), model.num_parameters()
    assert_right(model, name)
    torch.testing.assert_close(get_matrices(model), matrices)
    assert model.num_parameters() == size
    assert max(get_block(model, 0).experts.parameters(), key=torch.numel).itemsize == 1


@pytest.mark.parametrize("name", ["fp8", "fp8-ue8m0", *FOUR_BITS])
def test_tokens_of_16_bits(name, device):
    model = load(name, dtype=torch.bfloat16, device_map=device)
    assert_right(model, name, LIMITS["bf16" if name == "mxfp4" else "e4m3"])


@pytest.mark.parametrize("name", ["fp8", "fp4"])
def test_replaced_blocks_run_their_quantised_experts(name):
    model = load(name, "eager")
    assert replace_blocks(model) == 1
    assert_right(model, name)


def test_fp8_is_read_in_place():
    model = load("fp8")
    before = run_block(model, "fp8")
    get_block(model, 0).experts.down_proj_scale_inv.data *= 2
    assert (run_block(model, "fp8") == 2 * before).all()


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_fp8_with_one_scale_for_each_matrix(scheme):
    stock = make_model().bfloat16()
    model, usual = copy.deepcopy(stock), get_block(stock).experts
    settings = {"weight_block_size": None, "scale_fmt": "float", "dequantize": False}
    scheme = SimpleNamespace(activation_scheme=scheme, **settings)
    finegrained_fp8.replace_with_fp8_linear(model, [r"(?!.*\.experts$)"], scheme)
    experts = get_block(model).experts.to_empty(device="cpu")
    for name, parameter in experts.named_parameters():
        parameter.copy_(torch.rand(parameter.shape) / 100 + 0.05 if "scale" in name else 0)
    for name in ("gate_up_proj", "down_proj"):
        values, scales = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
        values.copy_(getattr(usual, name) * 16)
        scales = scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
        getattr(usual, name).copy_(values.float() * scales)
    model.set_experts_implementation("moe_mlir")
    inputs = torch.randn(9, 32).bfloat16(), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    with count_kernels() as calls:
        actual = experts(*inputs).float().numpy()
    assert calls == {"experts": 1}
    assert_close(actual, usual(*inputs).float().numpy(), LIMITS["e4m3"])


def test_gradients_through_fp8_are_left_to_transformers(monkeypatch):
    """Its own kernels come from the Hub, and need a GPU."""
    model, tokens = load("fp8"), torch.ones(1, 3, 96, requires_grad=True)
    functions = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS._global_mapping
    monkeypatch.setitem(functions, "grouped_mm", lambda experts, x, ids, weights: 3 * x)
    with torch.enable_grad():
        get_block(model, 0)(tokens).sum().backward()
    assert (tokens.grad == 3).all()


@pytest.mark.parametrize("name", FOUR_BITS)
def test_packed_experts_are_copied_moved_and_loaded(name, tmp_path):
    model = load(name)
    assert_right(model, name)
    experts = get_block(model, 0).experts
    assert all(p.is_meta for p in experts.parameters() if p.dim() > 2)
    assert_right(copy.deepcopy(model), name)
    torch.save(model, tmp_path / "model.pt")
    assert_right(torch.load(tmp_path / "model.pt", weights_only=False), name)
    assert_right(model.to("cpu"), name)

    saved = copy.deepcopy(experts.state_dict())
    experts.load_state_dict({own: torch.zeros_like(tensor) for own, tensor in saved.items()})
    assert not run_block(model, name).any()
    experts.load_state_dict(saved)
    assert_right(model, name)


def test_packed_experts_follow_edits_and_new_weights():
    model = load("mxfp4")
    stock = load("mxfp4", "eager", quantization_config=Mxfp4Config(dequantize=True)).float()
    run_block(model, "mxfp4")
    ours, theirs = get_block(model, 0).experts, get_block(stock, 0).experts
    ours.limit = theirs.limit = 0.25
    doubled = ours.state_dict()["down_proj_scales"] + 1
    ours.down_proj_scales = torch.nn.Parameter(doubled, requires_grad=False)
    theirs.down_proj *= 2
    expected = get_block(stock, 0)(torch.from_numpy(get_case("mxfp4").input)[None])[0][0]
    assert_close(run_block(model, "mxfp4"), expected.numpy(), LIMITS["f32"])


def test_packed_experts_may_be_offloaded():
    model = load("mxfp4")
    accelerate.cpu_offload(get_block(model, 0), execution_device=torch.device("cpu"))
    for _ in range(2):
        assert_right(model, "mxfp4")


def test_packed_experts_compile_to_one_graph_and_refuse_a_backward_pass():
    block, tokens = get_block(load("mxfp4"), 0), torch.randn(1, 3, 96)
    expected = block(tokens)
    assert_near(torch.compile(block, fullgraph=True, backend="aot_eager")(tokens), expected)
    with torch.enable_grad(), pytest.raises(MoeError, match="computes no gradients"):
        block(tokens.requires_grad_())[0].sum().backward()


def test_mxfp4_model_is_saved_as_it_was_published(tmp_path):
    model, ids = load("mxfp4"), torch.arange(7)[None]
    actual = model(ids, output_router_logits=True)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    for name, tensor in load_file(get_case("mxfp4").model / "model.safetensors").items():
        assert torch.equal(saved[name], tensor.to(saved[name].dtype))
    stock = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True), experts_implementation="eager"
    )
    expected = stock.float()(ids, output_router_logits=True)
    assert_near((actual.logits, actual.router_logits), (expected.logits, expected.router_logits))


def test_mxfp4_is_expanded_on_request():
    model = load("mxfp4", quantization_config=Mxfp4Config(dequantize=True)).float()
    assert get_block(model, 0).experts.down_proj.is_floating_point()
    assert_right(model, "mxfp4")


def make_triton_kernels():
    """Stands for those on the Hub, with a layout that scrambles and pads."""
    layout = SimpleNamespace(unswizzle_data=lambda data: data.flip(1) ^ 0x5A)

    def convert(data, _):
        scrambled = torch.nn.functional.pad(data, (0, 3, 0, 5)).flip(1) ^ 0x5A
        return SimpleNamespace(storage=SimpleNamespace(data=scrambled, layout=layout))

    space = SimpleNamespace
    layouts = space(StridedLayout=0, make_default_matmul_mxfp4_w_layout=lambda mx_axis: (0, {}))
    return space(
        tensor=space(FP4=0, convert_layout=convert, wrap_torch_tensor=lambda x, dtype=0: x),
        tensor_details=space(layout=layouts),
        matmul_ogs=space(PrecisionConfig=space, FlexCtx=space, InFlexData=space),
    )


def test_mxfp4_is_taken_from_the_layout_of_triton(monkeypatch):
    kernels = make_triton_kernels()
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: kernels)
    monkeypatch.setattr(mxfp4, "triton_kernels_hub", kernels, raising=False)
    model = load("mxfp4", "eager", quantization_config=Mxfp4Config(dequantize=True)).float()
    mxfp4.replace_with_mxfp4_linear(model, Mxfp4Config())
    model.is_quantized, model.quantization_method = True, QuantizationMethod.MXFP4
    experts = get_block(model, 0).experts.to_empty(device="cpu")
    tensors = load_file(get_case("mxfp4").model / "model.safetensors")
    for matrix in ("gate_up_proj", "down_proj"):
        prefix = f"model.layers.0.mlp.experts.{matrix}"
        getattr(experts, f"{matrix}_bias").copy_(tensors[f"{prefix}_bias"])
        blocks, scales = tensors[f"{prefix}_blocks"], tensors[f"{prefix}_scales"]
        mxfp4.swizzle_mxfp4_convertops(blocks, scales, experts, matrix, "cpu:0", kernels)
    assert replace_blocks(model) == 1
    assert_right(model, "mxfp4")


@pytest.mark.parametrize("method", [QuantizationMethod.GPTQ, QuantizationMethod.AWQ])
def test_experts_that_a_quantiser_has_split_are_refused_by_name(method):
    model = make_model()
    model.is_quantized, model.quantization_method = True, method
    # Their libraries quantise only linear modules, so they make some for each expert.
    get_block(model).experts = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(4))
    for start in (replace_blocks, lambda model: model.set_experts_implementation("moe_mlir")):
        with pytest.raises(MoeError, match=f"quantised by {method.value}, .* is a ModuleList"):
            start(model)
    assert model.get_experts_implementation() == {"": "eager"}


def test_experts_that_transformers_has_expanded_say_so():
    model = make_model()
    model.is_quantized, model.quantization_method = True, QuantizationMethod.COMPRESSED_TENSORS
    with pytest.warns(UserWarning, match="experts of this compressed-tensors model as floats"):
        replace_blocks(model)
    assert_alike(model, make_model(), experts=LAYERS)
