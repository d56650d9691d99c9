#!/usr/bin/env python3
"""Regenerates test/Fixtures: tiny checkpoints, and what transformers computes from them.

Each case is a folder with `model/`, `case.json` (the layer to run), `input.safetensors` and
`expected.safetensors` (float32). Needs the packages of requirements/fixtures.txt.
"""

import argparse
import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

NUM_TOKENS = 43
# A token is kept only if its choices lead the runners-up by this much, which is several times
# what rounding the router to bf16 can move them.
LOGIT_MARGIN = 0.05
SCORE_MARGIN = 0.01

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


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    layer: int = 0
    dtype: str = "bfloat16"
    shard_size: str = "1GB"
    fused: bool = False
    bias_mean: float = 0.0


def shape(model_type: str, hidden: int, width: int, experts: int, top_k: int) -> dict[str, Any]:
    width_key, experts_key = {
        "mixtral": ("intermediate_size", "num_local_experts"),
        "qwen3_moe": ("moe_intermediate_size", "num_experts"),
        "deepseek_v3": ("moe_intermediate_size", "n_routed_experts"),
    }[model_type]
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        width_key: width,
        experts_key: experts,
        "num_experts_per_tok": top_k,
    }


def qwen(hidden: int, width: int, experts: int, top_k: int, **rest: Any) -> dict[str, Any]:
    return shape("qwen3_moe", hidden, width, experts, top_k) | {"norm_topk_prob": True} | rest


def deepseek(hidden: int, width: int, experts: int, top_k: int, **rest: Any) -> dict[str, Any]:
    layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    return shape("deepseek_v3", hidden, width, experts, top_k) | layers | rest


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
}


def save_checkpoint(case: Case, folder: Path) -> None:
    has_bias = case.config["model_type"] == "deepseek_v3"
    settings = SMALL_MODEL | (SMALL_LATENT_ATTENTION if has_bias else {}) | case.config
    config = AutoConfig.for_model(**settings)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, case.dtype))
    # The default initialisation is so small that routing would be flat and SiLU linear.
    for parameter in model.parameters():
        parameter.copy_(torch.randn(parameter.shape) * 1.3 / parameter.shape[-1] ** 0.5)
    if has_bias:
        gate = model.model.layers[case.layer].mlp.gate
        gate.e_score_correction_bias = case.bias_mean + 0.15 * torch.randn(config.n_routed_experts)
    model.save_pretrained(
        folder, max_shard_size=case.shard_size, save_original_format=not case.fused
    )
    (folder / "generation_config.json").unlink()


def lead(values: torch.Tensor, count: int) -> torch.Tensor:
    """How far the `count` largest values of each row are ahead of the next."""
    ranked = torch.nn.functional.pad(values.sort(descending=True).values, (0, 1), value=-torch.inf)
    return ranked[:, count - 1] - ranked[:, count]


def is_clear_of_ties(config: Any, gate: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = tokens @ gate.weight.T
    if config.model_type != "deepseek_v3":
        return lead(logits, config.num_experts_per_tok) > LOGIT_MARGIN
    scores = (logits.sigmoid() + gate.e_score_correction_bias).unflatten(1, (config.n_group, -1))
    groups = scores.topk(2).values.sum(-1)
    rejected = groups < groups.topk(config.topk_group).values[:, -1:]
    candidates = scores.masked_fill(rejected[..., None], -torch.inf).flatten(1)
    margin = lead(groups, config.topk_group).minimum(lead(candidates, config.num_experts_per_tok))
    return margin > SCORE_MARGIN


def make_case(case: Case, folder: Path) -> None:
    save_checkpoint(case, folder / "model")
    # The answer comes from the files, not from the model that wrote them.
    model, report = AutoModelForCausalLM.from_pretrained(
        folder / "model",
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise SystemExit(f"{folder} did not load cleanly: {report}")
    block = model.model.layers[case.layer].mlp

    # Exact in both bf16 and f16, so that every --dtype sees the same input.
    tokens = torch.randn(10 * NUM_TOKENS, model.config.hidden_size).half().bfloat16().float()
    tokens = tokens[is_clear_of_ties(model.config, block.gate, tokens)][:NUM_TOKENS]
    if len(tokens) < NUM_TOKENS:
        raise SystemExit(f"{folder}: only {len(tokens)} tokens are clear of routing ties")

    stored = tokens.to(getattr(torch, case.dtype))
    save_file({"hidden_states": stored}, folder / "input.safetensors")
    save_file({"output": block(tokens[None])[0]}, folder / "expected.safetensors")
    (folder / "case.json").write_text(json.dumps({"layer": case.layer}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "test/Fixtures")
    output: Path = parser.parse_args().output
    torch.set_grad_enabled(False)
    for name, case in CASES.items():
        # Seeding by name lets a case be added without changing the others.
        torch.manual_seed(zlib.crc32(name.encode()))
        shutil.rmtree(output / name, ignore_errors=True)
        make_case(case, output / name)


if __name__ == "__main__":
    main()
