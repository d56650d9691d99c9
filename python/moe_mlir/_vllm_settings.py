"""Turns vLLM's settings for a layer into ours, or says why that cannot be done."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from moe_mlir._compiler import Options
from moe_mlir._config import Activation, ClampedSwiglu, ExpertsConfig, Routing
from moe_mlir._engine import Unsupported, choose_storage, read_compression, refuse_any
from moe_mlir._engine_weights import Weights

#: The parts of a layer. These subclasses change only how it is loaded, or given its routing.
_CLASSES = (
    "MoERunner",
    "TransformersMoERunner",
    "RoutedExperts",
    "DbrxExperts",
    "GptOssRoutedExperts",
    "TransformersRoutedExperts",
    "FusedMoEConfig",
)
#: Their model code reaches into vLLM's kernel, or reads its weights.
_INTRUSIVE_ARCHITECTURES = ("Ergo", "Zaya")
#: These deliver a row for each token, with global ids.
_DISPATCHERS = ("allgather_reducescatter", "deepep_high_throughput")
#: These hand over weights that another process has laid out for its own kernels.
_PROCESSED_LOAD_FORMATS = ("ipc_cache", "model_share", "modelexpress", "tensorizer")
_PLAIN_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_pytorch_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_pytorch_tanh",
    "relu2_no_mul": "relu2",
}


def check_deployment(config: Any, runner: Any) -> None:
    """Takes the `VllmConfig` and the `MoERunner`. What `getattr` reads is new in 0.36."""
    layer, moe = runner.routed_experts, runner.moe_config
    for part in runner, layer, moe:
        if type(part).__name__ not in _CLASSES:
            raise Unsupported(f"moe_mlir does not know what {type(part).__name__} changes")
    parallel = moe.moe_parallel_config
    offload, load_format = config.offload_config, config.load_config.load_format
    overrides = config.model_config.quantization_config
    dispatcher = parallel.all2all_backend
    is_dispatched = parallel.use_all2all_kernels or parallel.dp_size > 1
    refuse_any(
        {
            "the model's code depends on vLLM's kernel": any(
                name.startswith(_INTRUSIVE_ARCHITECTURES)
                for name in config.model_config.architectures
            ),
            "--quantization-config has a scheme for MoE layers": overrides and overrides.moe,
            "LoRA is enabled for its experts": moe.is_lora_enabled,
            "its shared experts are stored among the routed ones": (
                layer.expert_map_manager.num_fused_shared_experts
            ),
            f"moe_mlir does not take tokens from the dispatcher {dispatcher}": (
                dispatcher == "passthrough" or (is_dispatched and dispatcher not in _DISPATCHERS)
            ),
            "elastic expert parallelism is enabled": config.parallel_config.enable_elastic_ep,
            "fault tolerance is enabled": getattr(
                config.parallel_config, "enable_fault_tolerance", False
            ),
            "--monokernel is set": getattr(config.kernel_config, "monokernel", False),
            "weights are offloaded": offload.uva.cpu_offload_gb
            or offload.prefetch.offload_group_size,
            f"the load format is {load_format}": load_format in _PROCESSED_LOAD_FORMATS,
        }
    )


def check_compression(config: Any) -> None:
    model = config.model_config
    refuse_any(
        {
            "sleep mode's pool would keep the plain weights too": (
                model.enable_sleep_mode or model.enable_cumem_allocator
            ),
            "a weight transfer engine writes to their memory": config.weight_transfer_config,
        }
    )


def _find_activation(layer: Any) -> Activation:
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, beta = layer.swiglu_alpha, layer.swiglu_beta
    is_plain = alpha in (None, 1) and beta in (None, 0)
    if name in _PLAIN_ACTIVATIONS and is_plain and limit is None:
        return _PLAIN_ACTIVATIONS[name]
    if limit is not None and (name == "swigluoai_uninterleave" or (name == "silu" and is_plain)):
        return ClampedSwiglu(limit, 1.0 if alpha is None else alpha, beta or 0.0)
    # vLLM's kernels disagree on whether these two take other constants.
    if name == "swigluoai" and limit in (None, 7) and alpha in (None, 1.702) and beta in (None, 1):
        return ClampedSwiglu(7.0, 1.702, 1.0)
    if name == "swiglustep" and limit in (None, 7) and is_plain:
        return lambda gate, up: (gate * gate.sigmoid()).clamp(max=7.0) * up.clamp(-7.0, 7.0)
    settings = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    given = "".join(f", {key}={value}" for key, value in settings.items() if value is not None)
    raise Unsupported(f"moe_mlir does not have the activation {name}{given}")


def configure_experts(layer: Any, weights: Weights) -> ExpertsConfig:
    """Without a router. vLLM itself applies a `routed_scaling_factor` that is not the router's."""
    tensors = weights.read(layer)
    width, is_gated = layer.moe_config.intermediate_size_per_partition, layer.activation.is_gated
    # `Experts` tells from the shape whether there is a gate, and vLLM may leave room for one.
    if not is_gated and tensors["gate_up"].shape[1] == 2 * width:
        raise Unsupported("its weights have rows for a gate, and its activation has none")
    config = ExpertsConfig(
        top_k=layer.top_k,
        activation=_find_activation(layer),
        interleaved=layer.activation.value == "swigluoai",
        weight_on_input=layer.apply_router_weight_on_input,
        format=weights.format,
        dtype=layer.moe_config.in_dtype,
    )
    return choose_storage(config, tensors)


def choose_options() -> Options:
    return Options(batch_invariant=envs.VLLM_BATCH_INVARIANT, compression=read_compression())


def find_routing(config: Any, router: Any) -> Routing:
    """The rule of one of vLLM's routers, if nothing else needs the ids that it would give."""
    kind = type(router).__name__
    outputs = getattr(config, "aux_output_config", config.model_config)
    refuse_any(
        {
            "EPLB needs the ids": router.eplb_state is not None,
            "the ids are returned": outputs.enable_return_routed_experts,
            f"moe_mlir does not have the rule of {kind}": (
                kind not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
            ),
            "its choice depends on the tokens' ids": any(
                getattr(router, name, None) is not None
                for name in ("_hash_indices_table", "bias_vl")
            ),
        }
    )
    groups = None
    if kind == "GroupedTopKRouter":
        count, experts = router.num_expert_group, router.global_num_experts
        if experts <= count or experts % count:
            raise Unsupported(f"{experts} experts do not form {count} groups")
        groups = (count, router.topk_group) if router.topk_group < count else None
    has_correction = "correction" in read_correction(router)
    return Routing(
        scoring=router.scoring_func,
        normalize=router.renormalize,
        scale=1.0 if kind == "FusedTopKRouter" else router.routed_scaling_factor,
        groups=groups,
        group_score="top2_sum" if has_correction else "max",
    )


def read_correction(router: Any) -> dict[str, Tensor]:
    correction = getattr(router, "e_score_correction_bias", None)
    return {} if correction is None else {"correction": correction}


def has_plain_gate(config: Any, runner: Any) -> bool:
    """Whether the runner computes the logits itself, by a product in the tokens' type alone."""
    gate = runner.gate
    return (
        type(gate).__name__ in ("ReplicatedLinear", "GateLinear")
        and type(gate.quant_method) is UnquantizedLinearMethod
        and gate.weight.dtype == runner.moe_config.in_dtype
        and not gate.skip_bias_add
        and runner.shared_expert_gate is None
        and config.lora_config is None
    )


def read_gate(gate: Any) -> dict[str, Tensor]:
    return {"router": gate.weight} | ({} if gate.bias is None else {"router_bias": gate.bias})
