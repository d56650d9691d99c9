"""Jobs on one of SGLang's `FusedMoE` layers. Most expected values are its Triton kernel's."""

import logging
import os
import types
from unittest import mock

import sglang_shim

# isort: split
import torch
from sglang.srt.distributed.bootstrap import init_parallel_runtime
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, override_config
from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeA2ABackend, initialize_moe_config
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.model_loader.weight_utils import resolve_expert_param_name
from sglang.srt.models.gpt_oss import GptOssForCausalLM
from sglang.srt.runtime_context import SpawnRanks, get_flags, publish
from sglang.srt.server_args import ServerArgs

from checkpoints import FORMATS, draw_mxfp4
from moe_mlir import MoeError, _sglang, _sglang_formula, _sglang_layers
from packing_on_cpu import treat_packing_as_compression

EXPERTS, HIDDEN, WIDTH, TOP_K, TOKENS = 4, 256, 128, 3, 9
#: Few large tiles are the least work for the interpreter.
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


def draw_parameters(layer):
    """Gates have a deviation near 4, so that every limit is reached."""
    for name, parameter in layer.named_parameters():
        drawn = torch.randn(parameter.shape)
        if "input_scale" in name:
            # Small enough to saturate, which no dynamic scale would.
            drawn = torch.full_like(drawn, 2**-8 if "w13" in name else 2**-5)
        elif "scale" in name:
            drawn = (0.5 + torch.rand(parameter.shape)) / 160
        elif parameter.dtype == sglang_shim.E4M3:
            drawn *= 40
        elif "bias" not in name:
            drawn /= 4
        parameter.data.copy_(drawn)


def make_layer(server=None, quantization=None, load=draw_parameters, process=None, **settings):
    """`process` takes the place of SGLang's own step after loading."""
    logging.basicConfig(level=logging.INFO, force=True)
    arguments = ServerArgs(model_path="dummy", device="cpu", **server or {})
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    initialize_moe_config()
    init_parallel_runtime(server_args=arguments, device="cpu", dist_port=0)
    if quantization:
        name = settings.pop("method", quantization["quant_method"])
        method = QUANTIZATION_METHODS[name]
        settings["quant_config"] = method.from_config(quantization)
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
    usual = {"layer_id": 0, "top_k": TOP_K, "params_dtype": torch.float16, "inplace": False}
    layer = FusedMoE(**sizes | usual | settings)
    torch.manual_seed(0)
    if process:
        layer.quant_method.process_weights_after_loading = process
    _sglang._after_building(None, layer)
    load(layer)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def draw_inputs(tokens=TOKENS, top_k=TOP_K, hidden=HIDDEN):
    """Some choices are another rank's."""
    ids = (torch.rand(tokens, EXPERTS + 1).topk(top_k).indices - 1).int()
    routing = StandardTopKOutput(0.25 + torch.rand(tokens, top_k), ids, None)
    return torch.randn(tokens, hidden).half(), routing


def find_triton_weights(layer, dispatched):
    method = layer.quant_method
    if type(method).__name__ != "ModelOptFp8MoEMethod":
        return method.get_triton_quant_info(layer)
    with mock.patch.object(method.runner, "run", lambda _, weights: weights):
        return method.apply(layer, dispatched)


def run_triton(layer, tokens, routing):
    """SGLang's path for a GPU."""
    dispatched = StandardDispatchOutput(tokens.clone(), None, routing)
    weights = find_triton_weights(layer, dispatched)
    if weights.use_fp8_w8a8 and weights.w2_scale.dim() == 1 and weights.a2_scale is None:
        # Triton then gives each token a scale, as we do, and not one to the whole batch.
        weights.per_channel_quant = True
        weights.w13_scale = weights.w13_scale[:, None].repeat(1, 2 * WIDTH)
        weights.w2_scale = weights.w2_scale[:, None].repeat(1, HIDDEN)
    settings = layer.moe_runner_config
    # That of a rank's share, which alone applies `swiglu_limit` without a native kernel.
    share = mock.patch.object(settings, "num_experts", None)
    platform = mock.patch.object(fused_moe, "_is_hip", settings.swiglu_limit is not None)
    with override_config(TILES), share, platform:
        return fused_experts_none_to_triton(dispatched, weights, settings).hidden_states


def run_triton_in_float32(layer, tokens, routing):
    """For fp8 weights, so that the reference adds no roundings of its own to those of fp8."""
    if layer.w2_weight.dtype != sglang_shim.E4M3:
        return run_triton(layer, tokens, routing)
    with mock.patch.object(fused_moe, "tl", types.SimpleNamespace(float16=fused_moe.tl.float32)):
        return run_triton(layer, tokens.float(), routing).half()


def take_over(layer, device="cpu"):
    """With the formula of a GPU, on any device."""

    def describe_config(settings, weights, device):
        return _sglang_formula.describe_config(settings, weights, torch.device("cuda"))

    with (
        mock.patch.object(_sglang_layers, "describe_config", describe_config),
        treat_packing_as_compression(),
    ):
        _sglang_layers.take_over(torch.nn.ModuleDict({"experts": layer}), device)


def run_ours(forward, tokens, routing):
    with mock.patch.object(FusedMoE, "run_moe_core", side_effect=AssertionError("fell back")):
        return forward(tokens, routing)


def compare(*, device="cpu", keeps_weights=False, interleaves=False, **settings):
    """Our output, and Triton's."""
    layer = make_layer(**settings)
    layer.moe_runner_config.no_combine_keep_router_weight = keeps_weights
    tokens, routing = draw_inputs()
    expected = run_triton_in_float32(layer, tokens, routing)
    if interleaves:
        # What SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED does after loading, on a GPU.
        layer.w13_weight.copy_(torch.stack(layer.w13_weight.chunk(2, 1), 2).flatten(1, 2))
        layer.quant_method.w13_swiglu_interleaved = True
    take_over(layer.to(device), device)
    routing = StandardTopKOutput(*(x.to(device) for x in routing[:2]), None)
    return run_ours(layer, tokens.to(device), routing).cpu(), expected


def load_checkpoint(layer, format):
    """Through SGLang's loader. Returns the weights of w1, w3 and w2, in float32."""
    exact, width, parameters = [], layer.intermediate_size_per_partition, layer._parameters
    shapes = {"w1": (width, HIDDEN), "w3": (width, HIDDEN), "w2": (HIDDEN, width)}
    for shard, shape in shapes.items():
        drawn = [FORMATS[format][0](*shape) for _ in range(EXPERTS)]
        exact.append(torch.stack([weights for _, weights in drawn]))
        for expert, (tensors, _) in enumerate(drawn):
            for suffix, tensor in tensors.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = parameters[resolve_expert_param_name(name, parameters)]
                parameter.weight_loader(parameter, tensor, name, shard, expert)
    return exact


def load_gpt_oss(layer, format):
    """Through the model's loader. Returns both matrices, each followed by its bias."""
    hidden, width = layer.hidden_size, layer.intermediate_size_per_partition
    model = torch.nn.ModuleDict({"experts": layer})
    model.config = types.SimpleNamespace(intermediate_size=width, num_local_experts=EXPERTS)
    model._is_on_this_pp_rank = lambda _: True
    stored, exact = [], []
    for name, shape in {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}.items():
        tensors, weights = draw_mxfp4(EXPERTS, *shape)
        tensors["bias"] = torch.randn(EXPERTS, shape[0]).bfloat16()
        stored += [(f"experts.{name}_{suffix}", tensor) for suffix, tensor in tensors.items()]
        exact += [weights, tensors["bias"].float()]
    GptOssForCausalLM._load_mxfp4_experts_weights(model, stored)
    return exact


def copy_parameters(layer):
    return {name: tensor.cpu().clone() for name, tensor in layer.state_dict().items()}


def make_packed_layer(format, device="cpu", load=load_checkpoint, **settings):
    """With the formula of a GPU, on any device. Also returns its weights."""
    exact, loaded = [], {}

    def load_and_move(layer):
        exact.extend(load(layer, format))
        loaded.update(copy_parameters(layer))
        layer.to(device)

    def describe_config(layer, weights, device):
        return _sglang_formula.describe_packed_config(layer, weights, torch.device("cuda"))

    settings = {"server": {"moe_runner_backend": "marlin"} if format == "nvfp4" else {}} | settings
    # As in the models that keep compressed-tensors' names for MXFP4.
    settings.setdefault("serves_fused_mxfp4", False)
    quantization = FORMATS[format][1]([]) if "method" in settings else configure(format)
    with mock.patch.object(_sglang_layers, "describe_packed_config", describe_config):
        layer = make_layer(quantization=quantization, load=load_and_move, **settings)
    take_over(layer, device)
    for name, tensor in copy_parameters(layer).items():
        # The scales of MXFP4's padding, whose values are zeros, are not kept.
        if "mxfp4" not in format or "scale" not in name:
            assert torch.equal(tensor.view(torch.uint8), loaded[name].view(torch.uint8)), name
    return layer, exact


def configure(format):
    config = FORMATS[format][1]([])
    names = {"modelopt": "modelopt_fp4", "gptq": "gptq_marlin", "awq": "awq_marlin"}
    return config | {"quant_method": names.get(config["quant_method"], config["quant_method"])}


def round_to_fp8(rows):
    values, scales = sglang_shim.quantise_groups(rows, rows.shape[-1])
    return values.float() * scales


def run_packed(layer, device, tokens, routing):
    weights, ids, _ = routing
    if layer.should_fuse_routed_scaling_factor_in_topk:
        weights = layer.moe_runner_config.routed_scaling_factor * weights
    routing = StandardTopKOutput(weights.to(device), ids.to(device), None)
    return run_ours(layer, tokens.to(device), routing).cpu()


def compare_packed(*, format, device="cpu", is_updated=False, **settings):
    """Our output, and that of the exact weights. Nothing follows an update."""
    layer, (w1, w3, w2) = make_packed_layer(format, device, routed_scaling_factor=2.5, **settings)
    if is_updated:
        w1, w3, w2 = load_checkpoint(layer, format)
    tokens, routing = draw_inputs()
    weights, ids, _ = routing
    round_inputs = round_to_fp8 if "fp8" in format else torch.Tensor.float
    gate, up = (torch.einsum("tkih,th->tki", w[ids], round_inputs(tokens)) for w in (w1, w3))
    inner = round_inputs(torch.nn.functional.silu(gate) * up)
    expected = 2.5 * torch.einsum("tk,tkhi,tki->th", weights * (ids >= 0), w2[ids], inner)
    return run_packed(layer, device, tokens, routing), expected.half()


def compare_gpt_oss(*, device, runner, is_updated=False, compiles=False):
    """Marlin pads both sizes, as it does those of the real models."""
    settings = {"hidden_size": 320, "intermediate_size": 192, "routed_scaling_factor": 2.5}
    settings |= {"with_bias": True, "gemm1_alpha": 1.702, "gemm1_clamp_limit": 1.5}
    server = {"moe_runner_backend": runner}
    layer, exact = make_packed_layer("mxfp4", device, load_gpt_oss, server=server, **settings)
    w13, b13, w2, b2 = load_gpt_oss(layer, "mxfp4") if is_updated else exact
    tokens, routing = draw_inputs(hidden=320)
    weights, ids, _ = routing
    both = torch.einsum("tkih,th->tki", w13[ids], tokens.float()) + b13[ids]
    gate, up = both[..., ::2].clamp(max=1.5), both[..., 1::2].clamp(-1.5, 1.5)
    inner = gate * (1.702 * gate).sigmoid() * (up + 1)
    terms = torch.einsum("tkhi,tki->tkh", w2[ids], inner) + b2[ids]
    expected = 2.5 * torch.einsum("tk,tkh->th", weights * (ids >= 0), terms)
    if compiles:
        del os.environ["TORCHDYNAMO_DISABLE"]
        layer = torch.compile(layer, backend="aot_eager")
    with torch.no_grad():
        return run_packed(layer, device, tokens, routing), expected.half()


def call_packed_with_another_top_k():
    """The output for no tokens, and the error for some."""
    layer, _ = make_packed_layer("nvfp4")
    output = run_ours(layer, *draw_inputs(0, top_k=2))
    try:
        return output, run_ours(layer, *draw_inputs(top_k=2))
    except MoeError as error:
        return output, str(error)


def offer_for_packing(*, format, **settings):
    """How often SGLang rearranged the layer, and whether it still runs it."""
    process = mock.Mock()
    layer, _ = make_packed_layer(format, load=lambda *_: [], process=process, **settings)
    return process.call_count, "run_moe_core" not in vars(layer)


def load_without_us(*, format):
    """The error of SGLang's loader."""
    try:
        make_layer(quantization=configure(format), load=lambda to: load_checkpoint(to, format))
    except RuntimeError as error:
        return str(error)
    return ""


def replace_parameters():
    layer = make_layer()
    inputs = draw_inputs()
    layer.w2_weight.copy_(layer.w2_weight.flip(0))
    expected = run_triton(layer, *inputs)
    layer.w2_weight.copy_(layer.w2_weight.flip(0))
    take_over(layer)
    run_ours(layer, *inputs)
    layer.w2_weight = torch.nn.Parameter(layer.w2_weight.flip(0), requires_grad=False)
    return run_ours(layer, *inputs), expected


def compile_forward(**settings):
    layer = make_layer(**settings)
    inputs = draw_inputs()
    expected = run_triton(layer, *inputs)
    take_over(layer)
    del os.environ["TORCHDYNAMO_DISABLE"]
    with torch.no_grad():
        return run_ours(torch.compile(layer, backend="aot_eager"), *inputs), expected


def replay_graph(dtype=None, **settings):
    """A graph that was captured before the weights were overwritten."""
    layer = make_layer(**settings)
    tokens, routing = draw_inputs()
    expected = run_triton(layer, tokens, routing)
    if dtype:
        layer.to(dtype).moe_runner_config.params_dtype = dtype
        tokens = tokens.to(dtype)
    final = layer.w2_weight.cuda()
    layer.w2_weight.zero_()
    take_over(layer.cuda(), "cuda")
    tokens, routing = tokens.cuda(), StandardTopKOutput(*(x.cuda() for x in routing[:2]), None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run_ours(layer, tokens, routing)
    layer.w2_weight.copy_(final)
    _sglang._before_forward()
    graph.replay()
    return output.cpu(), expected


def call_twice(*, top_k=TOP_K, is_quantised=False, **settings):
    """Makes a call that differs from those the layer was compiled for."""
    layer = make_layer(**settings)
    tokens, routing = draw_inputs(top_k=top_k)
    # SGLang's formula for floats on a CPU knows no other ranks.
    routing.topk_ids.clamp_(min=-1 if "quantization" in settings else 0)
    expected = run_triton(layer, tokens, routing)
    take_over(layer)
    quantised = sglang_shim.quantise_groups(tokens, 128) if is_quantised else None
    if is_quantised:
        tokens = torch.full_like(tokens, torch.nan)
    with override_config(TILES):
        layer(tokens, routing, quantised)
        return layer(tokens, routing, quantised), expected


def compress(inner, **settings):
    os.environ["MOE_MLIR_COMPRESSION"] = "always"
    return globals()[inner](**settings)


def run_idle_rank():
    layer = make_layer()
    take_over(layer)
    return run_ours(layer, *draw_inputs(0))


def run_alone_and_together(**settings):
    layer = make_layer(**settings)
    take_over(layer)
    tokens, (weights, ids, _) = draw_inputs(300)
    return [
        run_ours(layer, tokens[:count], StandardTopKOutput(weights[:count], ids[:count], None))[:1]
        for count in (1, 300)
    ]


def offer(*, has_lora=False, capability=None, dispatcher="none", down_block=None, **settings):
    """Whether the layer was changed."""
    layer = model = make_layer(**settings)
    if has_lora:
        model = FusedMoEWithLoRA(layer, types.SimpleNamespace(name="triton"))
    # SGLang makes these two choices only on a GPU.
    layer.quant_method.w2_weight_block_size = down_block
    get_flags().moe.a2a_backend = MoeA2ABackend(dispatcher)
    before = dict(vars(layer))
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        take_over(model, "cuda" if capability else "cpu")
    return vars(layer) != before
