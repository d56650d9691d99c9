"""The models that make_fixtures.py builds."""

from dataclasses import dataclass
from typing import Any

# The rest of the model only has to exist.
SMALL_MODEL = {
    "vocab_size": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "num_hidden_layers": 1,
    "intermediate_size": 8,
}
SMALL_LATENT_ATTENTION = {
    "q_lora_rank": 4,
    "kv_lora_rank": 4,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 4,
    "v_head_dim": 4,
}
SMALL_LINEAR_ATTENTION = {
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
SMALL_INDEXER = {"index_head_dim": 4, "index_n_heads": 1}
SMALL_VISION = {
    "depth": 0,
    "hidden_size": 4,
    "num_heads": 1,
    "out_hidden_size": 4,
    "patch_size": 1,
    "num_position_embeddings": 1,
    "deepstack_visual_indexes": [],
}
SMALL_PARTS: dict[str, dict[str, Any]] = {
    "deepseek_v2": SMALL_LATENT_ATTENTION,
    "deepseek_v3": SMALL_LATENT_ATTENTION,
    "deepseek_v4": SMALL_INDEXER
    | {"q_lora_rank": 4, "o_groups": 1, "o_lora_rank": 4, "hc_mult": 1, "head_dim": 16},
    "gemma4_text": {"hidden_size_per_layer_input": 0, "global_head_dim": 4},
    "glm_moe_dsa": SMALL_LATENT_ATTENTION | SMALL_INDEXER,
    "llama4_text": {"intermediate_size_mlp": 8},
    "qwen3_5_moe_text": SMALL_LINEAR_ATTENTION,
    "qwen3_next": SMALL_LINEAR_ATTENTION,
}

SECOND_LAYER = {"num_hidden_layers": 2, "first_k_dense_replace": 1}


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    layer: int = 0
    dtype: str = "bfloat16"
    shard_size: str = "1GB"
    # Saved with the names and the fused experts that transformers keeps in memory.
    fused: bool = False
    bias_mean: float = 0.0
    # The type of a model with a vision tower, whose `text_config` is `config`.
    within: str | None = None


def shape(
    model_type: str, hidden: int, width: int, experts: int, top_k: int, **rest: Any
) -> dict[str, Any]:
    usual = ("intermediate_size", "num_local_experts", "num_experts_per_tok")
    if model_type.startswith("qwen"):
        usual = ("moe_intermediate_size", "num_experts", "num_experts_per_tok")
    if model_type.startswith(("deepseek", "glm", "nemotron")):
        usual = ("moe_intermediate_size", "n_routed_experts", "num_experts_per_tok")
    keys = {
        # Here `intermediate_size` is an alias, which would override the width.
        "deepseek_v4": ("intermediate_size", "n_routed_experts", "num_experts_per_tok"),
        "ernie4_5_moe": ("moe_intermediate_size", "moe_num_experts", "moe_k"),
        "gemma4_text": ("moe_intermediate_size", "num_experts", "top_k_experts"),
        "hunyuan_v1_moe": ("intermediate_size", "num_experts", "moe_topk"),
        "olmoe": ("intermediate_size", "num_experts", "num_experts_per_tok"),
    }.get(model_type, usual)
    sizes = dict(zip(keys, (width, experts, top_k), strict=True))
    return {"model_type": model_type, "hidden_size": hidden} | sizes | rest


def qwen(hidden: int, width: int, experts: int, top_k: int, **rest: Any) -> dict[str, Any]:
    return shape("qwen3_moe", hidden, width, experts, top_k) | {"norm_topk_prob": True} | rest


def deepseek(hidden: int, width: int, experts: int, top_k: int, **rest: Any) -> dict[str, Any]:
    return shape("deepseek_v3", hidden, width, experts, top_k) | SECOND_LAYER | rest


CASES = {
    "mixtral": Case(
        shape("mixtral", 40, 80, 6, 2) | {"num_hidden_layers": 2}, layer=1, shard_size="70KB"
    ),
    # Layers 0 and 2 are dense. With twelve experts, names do not sort in numeric order.
    "qwen3_moe": Case(qwen(72, 32, 12, 3, num_hidden_layers=3, decoder_sparse_step=2), layer=1),
    # Square projections, so that a transposed read has the right shape.
    "qwen3_moe-unnormalized": Case(
        qwen(40, 40, 10, 4, norm_topk_prob=False, num_hidden_layers=2, mlp_only_layers=[0]), layer=1
    ),
    # H = 2I makes gate_up_proj square.
    "qwen3_moe-fused": Case(qwen(64, 32, 9, 2), fused=True),
    "qwen3_moe-f16": Case(qwen(32, 72, 7, 2), dtype="float16"),
    "qwen3_moe-f32": Case(qwen(32, 24, 8, 3), dtype="float32"),
    "qwen3_moe-odd": Case(qwen(37, 19, 5, 3)),
    "deepseek_v3": Case(
        deepseek(48, 24, 24, 5, n_group=6, topk_group=2), layer=1, shard_size="100KB"
    ),
    # Every biased score is negative, so masking rejected groups with 0 would choose them.
    "deepseek_v3-negative-bias": Case(
        deepseek(32, 24, 12, 3, n_group=3, topk_group=1), layer=1, bias_mean=-3.0
    ),
    "deepseek_v3-two-shared": Case(
        deepseek(56, 24, 8, 2, n_group=1, topk_group=1, n_shared_experts=2), layer=1
    ),
    "deepseek_v3-unnormalized": Case(
        deepseek(
            32, 16, 16, 4, n_group=4, topk_group=3, norm_topk_prob=False, routed_scaling_factor=1.75
        ),
        layer=1,
    ),
    "deepseek_v2": Case(
        shape("deepseek_v2", 24, 16, 8, 3, routed_scaling_factor=1.5, mlp_bias=True)
        | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    ),
    # A limit that many values reach.
    "deepseek_v4": Case(
        shape("deepseek_v4", 32, 16, 8, 3, mlp_layer_types=["moe"], swiglu_limit=1.0)
    ),
    "deepseek_v4-hash": Case(
        shape("deepseek_v4", 24, 16, 6, 2, mlp_layer_types=["hash_moe"], vocab_size=19)
    ),
    "ernie4_5_moe": Case(
        shape("ernie4_5_moe", 32, 16, 6, 2, use_bias=True, moe_layer_start_index=0)
    ),
    "gemma4": Case(shape("gemma4_text", 40, 16, 6, 2, enable_moe_block=True)),
    "glm4_moe": Case(shape("glm4_moe", 24, 16, 8, 3) | SECOND_LAYER, layer=1),
    "glm_moe_dsa": Case(shape("glm_moe_dsa", 24, 8, 8, 3) | SECOND_LAYER, layer=1),
    # H = I, as published.
    "gpt_oss": Case(shape("gpt_oss", 24, 24, 6, 3)),
    "granitemoe": Case(shape("granitemoe", 32, 16, 7, 3)),
    "hunyuan_v1_moe": Case(
        shape("hunyuan_v1_moe", 24, 8, 6, 1) | {"num_hidden_layers": 2, "moe_topk": [1, 3]}, layer=1
    ),
    "llama4": Case(
        shape("llama4_text", 32, 16, 5, 1, num_hidden_layers=2, interleave_moe_layer_step=2),
        layer=1,
    ),
    "minimax_m2": Case(shape("minimax_m2", 24, 16, 8, 3)),
    "nemotron_h": Case(
        shape("nemotron_h", 32, 24, 8, 3, layers_block_type=["moe"], n_group=2, topk_group=1)
        | {"moe_shared_expert_intermediate_size": 40}
    ),
    "nemotron_h-latent": Case(
        shape("nemotron_h", 40, 24, 6, 2, layers_block_type=["moe"], routed_scaling_factor=5.0)
        | {"moe_shared_expert_intermediate_size": 32, "moe_latent_size": 16, "mlp_bias": True}
    ),
    "olmoe": Case(shape("olmoe", 24, 16, 7, 3)),
    # With the published jitter, nearly every weight would be 1.
    "phimoe": Case(shape("phimoe", 24, 16, 6, 2, router_jitter_noise=0.2)),
    "phimoe-fused": Case(shape("phimoe", 24, 8, 6, 2), fused=True),
    "qwen2_moe": Case(shape("qwen2_moe", 24, 16, 6, 2, shared_expert_intermediate_size=40)),
    "qwen3_5_moe": Case(
        shape("qwen3_5_moe_text", 32, 16, 6, 2, shared_expert_intermediate_size=16),
        fused=True,
        within="qwen3_5_moe",
    ),
    "qwen3_next": Case(shape("qwen3_next", 24, 8, 10, 4, shared_expert_intermediate_size=8)),
    # transformers finds the layout from the shapes, so H is neither I nor 2I.
    "qwen3_vl_moe": Case(shape("qwen3_vl_moe_text", 40, 16, 5, 2), within="qwen3_vl_moe"),
}
