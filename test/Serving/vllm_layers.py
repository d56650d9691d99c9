"""Builds single layers in a running vLLM, with settings that none of the tiny checkpoints has.

What is expected of them comes from vLLM's own routers and activations.
"""

import contextlib
from unittest import mock

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation, fused_moe
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config

from vllm_on_cpu import is_old

EXPERTS, HIDDEN, WIDTH, TOKENS = 8, 64, 32, 19


class OtherExperts(fused_moe.RoutedExperts):
    pass


def list_supported():
    """By name, the settings of a layer and its activation."""
    correction = torch.randn(EXPERTS) / 4
    clamped = {"swiglu_limit": 1.5, "swiglu_alpha": 1.25, "swiglu_beta": 0.5}
    groups = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
    cases = {
        "sigmoid": (
            {"scoring_func": "sigmoid", "renormalize": False, "activation": "gelu"},
            activation.GeluAndMul(),
        ),
        "corrected": (
            {"e_score_correction_bias": correction, "routed_scaling_factor": 1.5}
            | {"activation": "gelu_pytorch_tanh"},
            activation.GeluAndMul("tanh"),
        ),
        "best of each group": (
            groups | {"routed_scaling_factor": 2.0, "swiglu_limit": 1.5},
            activation.SiluAndMulWithClamp(1.5),
        ),
        "uneven groups": (
            groups | {"num_expert_group": 3, "activation": "swigluoai_uninterleave"} | clamped,
            activation.SiluAndMulWithClamp(*clamped.values()),
        ),
        "gate with a bias": (
            {"gate": ReplicatedLinear(HIDDEN, EXPERTS, bias=True), "activation": "swiglustep"},
            activation.SwigluStepAndMul(),
        ),
    }
    # vLLM 0.26 builds these only on a GPU.
    if not is_old():
        cases["no gate"] = (
            {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
            activation.ReLUSquaredActivation(),
        )
    return cases


def list_refused(config):
    """By name, the settings of a layer and any changes to the engine's."""
    parallel = config.parallel_config
    one_sided = {"enable_expert_parallel": True, "all2all_backend": "flashinfer_nvlink_one_sided"}
    nvfp4 = {"quant_config": ModelOptNvFp4Config(is_checkpoint_nvfp4_serialized=True)}
    return {
        # Each release has only one of these two.
        "strict": (nvfp4, (envs, {"VLLM_STRICT_QUANT_SCHEME": True, "create": True})),
        "marlin inputs": (nvfp4, (envs, {"VLLM_MARLIN_INPUT_DTYPE": "fp8", "create": True})),
        "clamped gelu": ({"activation": "gelu", "swiglu_limit": 7.0}, None),
        "silu with alpha": ({"swiglu_alpha": 2.0}, None),
        "other limit": ({"activation": "swigluoai", "swiglu_limit": 5.0}, None),
        "subclass": ({"routed_experts_cls": OtherExperts}, None),
        "dispatcher": ({"dp_size": 2}, (parallel, one_sided)),
        "elastic": ({}, (parallel, {"enable_elastic_ep": True})),
        "offloaded": ({}, (config.offload_config.uva, {"cpu_offload_gb": 1})),
        "load format": ({}, (config.load_config, {"load_format": "tensorizer"})),
    }


def build(name, settings):
    factory = fused_moe.FusedMoE if is_old() else fused_moe.FusedMoEFactory
    return factory(EXPERTS, 3, HIDDEN, WIDTH, prefix=name, **settings)


def run(config, runner, function):
    for parameter in runner.parameters():
        parameter.normal_(std=0.5)
    layer = runner.routed_experts
    layer.quant_method.process_weights_after_loading(layer)
    x, logits = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS)
    with set_forward_context(None, config):
        output = runner._forward_impl(x, logits, None)
        if runner.gate is not None:
            logits = x @ runner.gate.weight.T + runner.gate.bias
        weights, ids = runner.router.select_experts(x, logits)
    inner = function.forward_native(torch.einsum("tkrh,th->tkr", layer.w13_weight[ids], x))
    expected = torch.einsum("tk,tkhi,tki->th", weights, layer.w2_weight[ids], inner)
    return {"says": runner.moe_mlir.description, "output": output, "expected": expected}


@torch.inference_mode()
def try_settings(config):
    results = {}
    torch.manual_seed(0)
    with set_current_vllm_config(config):
        for name, (settings, function) in list_supported().items():
            results[name] = run(config, build(name, settings), function)
        for name, (settings, change) in list_refused(config).items():
            with (
                mock.patch.multiple(change[0], **change[1]) if change else contextlib.nullcontext()
            ):
                runner = build(name, settings)
            method = type(runner.routed_experts.quant_method)
            results[name] = {"says": runner.moe_mlir, "method": method.__module__}
    return results
