"""vLLM's Triton `fused_moe_kernel` for each GEMM, with Triton kernels to activate and sum."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from bench.formats import FP8, Format
from bench.peers import Stages, Step, Value, fused_moe_source, glue
from bench.peers.fused_moe_configs import Config, list_candidates
from bench.suites import Shape
from bench.weights import Weights
from bench.workload import DTYPE, Batch, Workload


class _Blocks(NamedTuple):
    """Each block's rows and expert. Without `rows`, block i holds just row i."""

    rows: torch.Tensor | None
    experts: torch.Tensor
    padded_rows: torch.Tensor


_MOST_CONFIGS = 10


def _get_block_shape(format: Format) -> list[int] | None:
    return [FP8.block_rows, *FP8.block_depths] if format == FP8 else None


def _list_variants(shape: Shape, format: Format, tokens: int) -> dict[str, tuple[Config, bool]]:
    """Each configuration, and whether its rows are sorted into blocks."""
    rows = tokens * shape.top_k
    # vLLM skips the sort for sparse batches. Here it is free, and only one token gains nothing.
    own = [
        (Config(*(config[field] for field in Config._fields)), 4 * rows > shape.experts)
        for config in fused_moe_source.find_own_configs(shape, tokens, _get_block_shape(format))
    ]
    others = list_candidates(shape, format, tokens)
    variants = {}
    for config, sorts in dict.fromkeys(own + [(config, tokens > 1) for config in others]):
        name = "{}x{}x{} group={} warps={} stages={}".format(*config)
        name += " unsorted" * (not sorts) + " (own)" * ((config, sorts) in own)
        variants[name] = config, sorts
    return dict(list(variants.items())[:_MOST_CONFIGS])


def _cut_into_blocks(batch: Batch, size: int, sorts: bool) -> _Blocks:
    """What vLLM's sort gives: room for the worst case, and an invalid row as padding."""
    experts, device = batch.experts.flatten(), batch.experts.device
    num_rows = len(experts)
    if not sorts:
        total = torch.tensor([num_rows * size], dtype=torch.int32, device=device)
        return _Blocks(None, experts.int(), total)
    by, pad = glue.sort_into_blocks(batch, size), torch.nn.functional.pad
    num_blocks = min(num_rows, triton.cdiv(num_rows + len(by.counts) * (size - 1), size))
    spare = num_blocks - len(by.block_experts)
    rows = pad(by.slots, (0, spare * size), value=num_rows)
    return _Blocks(rows, pad(by.block_experts, (0, spare), value=-1), rows.new_tensor([by.size]))


def _make_gemm(
    weights: Weights,
    config: Config,
    batches: list[Batch],
    blocks: list[_Blocks],
    is_down: bool,
) -> Step:
    launch = fused_moe_source.load().invoke_fused_moe_triton_kernel
    tokens, top_k = batches[0].experts.shape
    block_shape = _get_block_shape(weights.format)

    def multiply(forward: int, value: Value) -> torch.Tensor:
        rows, scales = value if isinstance(value, tuple) else (value, None)
        result = rows.new_empty(tokens, top_k, weights.values.shape[1], dtype=DTYPE)
        launch(
            rows,
            weights.values,
            result,
            A_scale=scales,
            B_scale=weights.scales,
            topk_weights=batches[forward].weights,
            sorted_token_ids=blocks[forward].rows,
            expert_ids=blocks[forward].experts,
            num_tokens_post_padded=blocks[forward].padded_rows,
            mul_routed_weight=is_down,
            top_k=1 if is_down else top_k,
            config=config._asdict(),
            compute_type=tl.bfloat16,
            use_fp8_w8a8=weights.format == FP8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=block_shape,
        )
        return result.flatten(0, 1)

    return multiply


class FusedMoe:
    logit_type = torch.float32

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def make_stages(self, batches: list[Batch]) -> Stages:
        workload, top_k = self._workload, self._workload.shape.top_k
        blocks: dict[tuple[int, bool], list[_Blocks]] = {}
        gate_up, down = {}, {}
        variants = _list_variants(workload.shape, workload.format, len(batches[0].tokens))
        for name, (config, sorts) in variants.items():
            key = config.BLOCK_SIZE_M, sorts
            if key not in blocks:
                blocks[key] = [_cut_into_blocks(batch, *key) for batch in batches]
            shared = config, batches, blocks[key]
            gate_up[name] = _make_gemm(workload.gate_up, *shared, is_down=False)
            down[name] = _make_gemm(workload.down, *shared, is_down=True)
        first: Stages = {}
        activate = glue.activate
        if depth := workload.block_depth:
            # vLLM too has one kernel for the tokens, and one that both activates and quantises.
            first["quantise"] = {"own": lambda _, rows: glue.quantise(rows, depth, activates=False)}
            activate = partial(glue.quantise, depth=depth, activates=True)
        return {
            **first,
            "gate_up": gate_up,
            "activation": {"own": lambda _, rows: activate(rows)},
            "down": down,
            "sum": {"own": lambda _, rows: glue.sum_rows(rows, top_k) if top_k > 1 else rows},
        }
