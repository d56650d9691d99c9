#!/usr/bin/env python3
"""Regenerates test/Fixtures/quantised: one layer in each format, packed by its own library.

The expected output is what transformers computes from the library's own decoding of the tensors.
Needs the packages of requirements/quantised-fixtures.txt.
"""

import argparse
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from fixture_formats import FORMATS, Format, Tensors
from safetensors.torch import save_file
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

HIDDEN, WIDTH, NUM_TOKENS, NUM_SAMPLES = 96, 64, 32, 512
# Every token takes both experts, so there is no routing tie, and every weight counts.
NUM_EXPERTS = 2
SIZES = {
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "num_local_experts": NUM_EXPERTS,
    "num_experts_per_tok": NUM_EXPERTS,
}
# Rounding to 4 bits stays below this. A library that is called wrongly does not.
LARGEST_ROUNDING = 0.2


def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16().float()


def draw_matrix(rows: int, depth: int) -> torch.Tensor:
    """Rows differ in size. Some have one sign, which gives the extreme zero points."""
    weight = draw(rows, depth) * (0.5 + torch.rand(rows, 1)) / depth**0.5
    weight[::11] = weight[::11].abs()
    weight[5::13] = -weight[5::13].abs()
    return weight


def pack(form: Format, weight: torch.Tensor, samples: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    tensors, decoded = form.pack(weight, samples)
    error = (decoded - weight).norm() / weight.norm()
    if decoded.dtype != torch.float32 or not error < LARGEST_ROUNDING:
        raise SystemExit(f"{form.config} decodes to {decoded.dtype} with an error of {error}")
    return tensors, decoded


def make_qwen3(form: Format, block: Any) -> Tensors:
    """Fills `block` with the decoded weights, and returns the stored ones."""
    block.gate.weight.copy_(draw(NUM_EXPERTS, HIDDEN) / 16)
    stored = {"gate.weight": block.gate.weight.bfloat16()}
    for expert in range(NUM_EXPERTS):
        gate, up = block.experts.gate_up_proj[expert].chunk(2)
        tokens = draw(NUM_SAMPLES, HIDDEN)
        for name, matrix in {
            "gate": gate,
            "up": up,
            "down": block.experts.down_proj[expert],
        }.items():
            samples = tokens
            if name == "down":
                samples = block.experts.act_fn(tokens @ gate.T) * (tokens @ up.T)
            tensors, decoded = pack(form, draw_matrix(*matrix.shape), samples)
            matrix.copy_(decoded)
            stored |= {f"experts.{expert}.{name}_proj{end}": part for end, part in tensors.items()}
    return stored


def make_gpt_oss(form: Format, block: Any) -> Tensors:
    """The same, for experts that are stacked, and are [in, out] in memory."""
    stored = {}
    for name, parameter in block.named_parameters():
        if not name.endswith("_proj"):
            stored[name] = parameter.copy_(draw(*parameter.shape) / 16).bfloat16()
            continue
        depth, rows = parameter.shape[1:]
        experts = [pack(form, draw_matrix(rows, depth), torch.empty(0)) for _ in parameter]
        parameter.copy_(torch.stack([decoded.T for _, decoded in experts]))
        for end in experts[0][0]:
            stored[name + end] = torch.stack([tensors[end] for tensors, _ in experts])
    return stored


FAMILIES = {
    "qwen3_moe": (Qwen3MoeSparseMoeBlock, make_qwen3, "moe_intermediate_size"),
    "gpt_oss": (GptOssMLP, make_gpt_oss, "intermediate_size"),
}


def make_case(form: Format, folder: Path) -> None:
    block_class, fill, width_key = FAMILIES[form.model_type]
    settings = {"model_type": form.model_type, width_key: WIDTH} | SIZES
    block = block_class(AutoConfig.for_model(**settings, experts_implementation="eager"))
    stored = {
        f"model.layers.0.mlp.{name}": part.contiguous() for name, part in fill(form, block).items()
    }
    tokens = draw(NUM_TOKENS, HIDDEN)
    output = block(tokens[None])
    output = (output[0] if isinstance(output, tuple) else output).reshape(tokens.shape)

    (folder / "model").mkdir(parents=True)
    for name, content in ({"config.json": settings | form.config} | form.side_files).items():
        (folder / "model" / name).write_text(json.dumps(content, indent=2) + "\n")
    save_file(stored, folder / "model/model.safetensors")
    save_file({"hidden_states": tokens.bfloat16()}, folder / "input.safetensors")
    save_file({"output": output}, folder / "expected.safetensors")
    (folder / "case.json").write_text(json.dumps({"layer": 0}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[1] / "test/Fixtures/quantised"
    parser.add_argument("--output", type=Path, default=default)
    parser.add_argument("names", nargs="*", help="the fixtures to write; all by default")
    args = parser.parse_args()
    if unknown := set(args.names) - set(FORMATS):
        parser.error(f"unknown fixtures {sorted(unknown)}; expected some of {list(FORMATS)}")
    torch.set_grad_enabled(False)
    for name in args.names or FORMATS:
        torch.manual_seed(zlib.crc32(name.encode()))
        shutil.rmtree(args.output / name, ignore_errors=True)
        make_case(FORMATS[name], args.output / name)


if __name__ == "__main__":
    main()
