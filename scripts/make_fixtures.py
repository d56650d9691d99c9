#!/usr/bin/env python3
"""Regenerates test/Fixtures: tiny checkpoints, and what transformers computes from them.

Each case is a folder with `model/`, `case.json` (the layer to run), `input.safetensors` and
`expected.safetensors` (float32). Needs the packages of requirements/fixtures.txt.
"""

import argparse
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from fixture_cases import CASES, SMALL_MODEL, SMALL_PARTS, SMALL_VISION, Case
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

NUM_TOKENS = 43
# A token is kept only if its choices lead the runners-up by this much, which is several times
# what rounding the router to bf16 can move them.
LOGIT_MARGIN = 0.05
SCORE_MARGIN = 0.01


def model_class(case: Case) -> Any:
    return AutoModelForImageTextToText if case.within else AutoModelForCausalLM


def find_layer(model: Any, case: Case) -> Any:
    return (model.model.language_model if case.within else model.model).layers[case.layer]


def find_tensor(layer: Any, *endings: str) -> torch.Tensor | None:
    tensors = layer.state_dict()
    return next((tensors[name] for name in tensors if name.endswith(endings)), None)


def randomize(model: Any, case: Case) -> None:
    """The default initialisation is so small that routing would be flat and SiLU linear."""
    for name, parameter in model.named_parameters():
        parameter.copy_(torch.randn(parameter.shape) * 1.3 / parameter.shape[-1] ** 0.5)
        if name.endswith(("scale", "layernorm_2.weight")):
            parameter.add_(1)
        # gpt-oss clamps at 7, whatever its configuration says.
        if name.endswith("gate_up_proj_bias"):
            parameter.mul_(20)
    for module in find_layer(model, case).modules():
        if hasattr(module, "e_score_correction_bias"):
            bias = case.bias_mean + 0.15 * torch.randn(module.e_score_correction_bias.shape)
            module.e_score_correction_bias.data = bias
        if hasattr(module, "tid2eid"):
            keys, top_k = module.tid2eid.shape
            module.tid2eid.copy_(torch.rand(keys, module.num_experts).topk(top_k).indices)


def transpose_experts(path: Path) -> None:
    tensors = load_file(path)
    for name in tensors:
        if ".experts." in name:
            tensors[name] = tensors[name].mT.contiguous()
    save_file(tensors, path, {"format": "pt"})


def save_checkpoint(case: Case, folder: Path) -> None:
    settings = SMALL_MODEL | SMALL_PARTS.get(case.config["model_type"], {}) | case.config
    if case.within:
        settings = {
            "model_type": case.within,
            "text_config": settings,
            "vision_config": SMALL_VISION,
        }
    config = AutoConfig.for_model(**settings)
    model = model_class(case).from_config(config, dtype=getattr(torch, case.dtype))
    randomize(model, case)
    model.save_pretrained(
        folder, max_shard_size=case.shard_size, save_original_format=not case.fused
    )
    (folder / "generation_config.json").unlink()
    # transformers reads the published layout of this family, but does not write it.
    if case.within == "qwen3_vl_moe" and not case.fused:
        transpose_experts(folder / "model.safetensors")


def lead(values: torch.Tensor, count: int) -> torch.Tensor:
    """How far the `count` largest values of each row are ahead of the next."""
    ranked = torch.nn.functional.pad(values.sort(descending=True).values, (0, 1), value=-torch.inf)
    return ranked[:, count - 1] - ranked[:, count]


def compute_logits(config: Any, layer: Any, tokens: torch.Tensor) -> torch.Tensor:
    if config.model_type == "gemma4_text":
        tokens = layer.router.norm(tokens) * layer.router.scale / config.hidden_size**0.5
    router = find_tensor(layer, ".gate.weight", ".wg.weight", "router.weight", "router.proj.weight")
    return torch.nn.functional.linear(tokens, router, find_tensor(layer, "router.bias"))


def is_clear_of_ties(config: Any, layer: Any, logits: torch.Tensor, top_k: int) -> torch.Tensor:
    bias = find_tensor(layer, "e_score_correction_bias")
    if bias is None:
        scores, least = logits, LOGIT_MARGIN
    elif config.model_type == "ernie4_5_moe":
        scores, least = logits.softmax(-1) + bias, SCORE_MARGIN
    elif config.model_type == "deepseek_v4":
        scores, least = torch.nn.functional.softplus(logits).sqrt() + bias, SCORE_MARGIN
    else:
        scores, least = logits.sigmoid() + bias, SCORE_MARGIN
    scores = scores.unflatten(1, (getattr(config, "n_group", 1), -1))
    kept = getattr(config, "topk_group", 1)
    groups = scores.topk(1 if bias is None else 2).values.sum(-1)
    rejected = groups < groups.topk(kept).values[:, -1:]
    candidates = scores.masked_fill(rejected[..., None], -torch.inf).flatten(1)
    return lead(groups, kept).minimum(lead(candidates, top_k)) > least


def draw_inputs(case: Case, config: Any, layer: Any) -> dict[str, torch.Tensor]:
    # Exact in both bf16 and f16, so that every --dtype sees the same input.
    tokens = torch.randn(10 * NUM_TOKENS, config.hidden_size).half().bfloat16().float()
    if find_tensor(layer, "tid2eid") is not None:
        keys = torch.arange(NUM_TOKENS) % config.vocab_size
        return {"hidden_states": tokens[:NUM_TOKENS], "input_ids": keys}
    top_k = (
        config.top_k_experts if config.model_type == "gemma4_text" else config.num_experts_per_tok
    )
    if isinstance(top_k, list):
        top_k = top_k[case.layer]
    tokens = tokens[is_clear_of_ties(config, layer, compute_logits(config, layer, tokens), top_k)]
    if len(tokens) < NUM_TOKENS:
        raise SystemExit(f"{case}: only {len(tokens)} tokens are clear of routing ties")
    return {"hidden_states": tokens[:NUM_TOKENS]}


def apply_layer(config: Any, layer: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    tokens = inputs["hidden_states"]
    # Gemma has no module for the MoE layer. These are the steps of its decoder layer.
    if config.model_type == "gemma4_text":
        _, weights, ids = layer.router(tokens)
        return layer.experts(layer.pre_feedforward_layernorm_2(tokens), ids, weights)
    names = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    block = next(getattr(layer, name) for name in names if hasattr(layer, name))
    output = block(*(tensor[None] for tensor in inputs.values()))
    return (output[0] if isinstance(output, tuple) else output).reshape(tokens.shape)


def make_case(case: Case, folder: Path) -> None:
    save_checkpoint(case, folder / "model")
    # The answer comes from the files, not from the model that wrote them.
    model, report = model_class(case).from_pretrained(
        folder / "model",
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise SystemExit(f"{folder} did not load cleanly: {report}")
    config, layer = model.config.get_text_config(), find_layer(model, case)
    inputs = draw_inputs(case, config, layer)
    stored = inputs["hidden_states"].to(getattr(torch, case.dtype))
    save_file(inputs | {"hidden_states": stored}, folder / "input.safetensors")
    save_file({"output": apply_layer(config, layer, inputs)}, folder / "expected.safetensors")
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
