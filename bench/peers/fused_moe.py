"""vLLM's Triton `fused_moe_kernel` for each product, with Triton kernels to activate and sum."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from bench.peers import Stages, Step, fused_moe_source, glue
from bench.suites import Shape
from bench.workload import Batch, Workload


class Config(NamedTuple):
    """The fields have the names that the kernel gives them."""

    BLOCK_SIZE_M: int
    BLOCK_SIZE_N: int
    BLOCK_SIZE_K: int
    GROUP_SIZE_M: int
    num_warps: int
    num_stages: int


class _Blocks(NamedTuple):
    """Each block's rows and expert. Without `rows`, block i holds just row i."""

    rows: torch.Tensor | None
    experts: torch.Tensor
    padded_rows: torch.Tensor


_MOST_CONFIGS = 10
# Deep, narrow tiles, for when there are few enough to leave multiprocessors idle.
_FOR_FEW_TOKENS = (
    Config(16, 32, 256, 1, 4, 5),
    Config(16, 32, 128, 1, 4, 5),
    Config(16, 32, 64, 1, 4, 4),
    Config(16, 64, 256, 1, 4, 3),
    Config(16, 64, 128, 1, 4, 4),
    Config(16, 64, 64, 1, 4, 5),
    Config(16, 128, 128, 1, 4, 5),
    Config(16, 128, 128, 1, 8, 3),
)
# By the most rows that an expert has on average. The likeliest come first.
_FOR_ROWS = {
    12: (
        Config(16, 64, 128, 1, 4, 4),
        Config(16, 128, 128, 1, 8, 3),
        Config(16, 64, 256, 1, 4, 3),
        Config(16, 256, 128, 1, 8, 2),
        Config(16, 32, 128, 1, 4, 5),
        Config(64, 128, 64, 1, 4, 3),
        Config(32, 128, 128, 1, 8, 3),
        Config(64, 64, 128, 1, 4, 4),
        Config(16, 64, 64, 1, 4, 5),
    ),
    48: (
        Config(32, 128, 128, 1, 8, 3),
        Config(64, 128, 64, 1, 4, 3),
        Config(64, 128, 128, 1, 8, 4),
        Config(64, 64, 128, 1, 4, 4),
        Config(32, 64, 128, 1, 4, 4),
        Config(128, 256, 64, 1, 8, 4),
        Config(128, 128, 64, 1, 8, 3),
        Config(64, 256, 64, 1, 8, 4),
    ),
}
_FOR_MANY_ROWS = (
    Config(128, 256, 64, 1, 8, 4),
    Config(128, 256, 64, 16, 8, 4),
    Config(128, 128, 64, 1, 8, 3),
    Config(128, 128, 64, 16, 8, 3),
    Config(128, 128, 64, 1, 8, 5),
    Config(64, 128, 64, 1, 4, 3),
    Config(64, 128, 128, 1, 8, 4),
    Config(64, 256, 64, 1, 8, 4),
)


def _list_variants(shape: Shape, tokens: int) -> dict[str, tuple[Config, bool]]:
    """Each configuration, and whether its rows are sorted into blocks."""
    rows = tokens * shape.top_k
    # vLLM skips the sort for sparse batches. Here it is free, and only one token gains nothing.
    own = [
        (Config(*(config[field] for field in Config._fields)), 4 * rows > shape.experts)
        for config in fused_moe_source.find_own_configs(shape, tokens)
    ]
    fitting = (configs for most, configs in _FOR_ROWS.items() if rows <= most * shape.experts)
    others = _FOR_FEW_TOKENS if tokens <= 4 else next(fitting, _FOR_MANY_ROWS)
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
    order, counts = batch.sort_rows(), batch.count_rows()
    padding = -counts % size
    padding_before = padding.cumsum(0) - padding
    places = torch.arange(num_rows, device=device) + padding_before[experts[order]]
    num_blocks = min(num_rows, triton.cdiv(num_rows + len(counts) * (size - 1), size))
    rows = torch.full((num_blocks * size,), num_rows, device=device)
    rows[places] = order
    owners = torch.full((num_blocks,), -1, device=device)
    owners[places // size] = experts[order]
    return _Blocks(rows.int(), owners.int(), (counts + padding).sum().int().reshape(1))


def _make_product(
    weights: torch.Tensor,
    config: Config,
    batches: list[Batch],
    blocks: list[_Blocks],
    is_down: bool,
) -> Step:
    launch = fused_moe_source.load().invoke_fused_moe_triton_kernel
    tokens, top_k = batches[0].experts.shape

    def multiply(forward: int, rows: torch.Tensor) -> torch.Tensor:
        result = rows.new_empty(tokens, top_k, weights.shape[1])
        launch(
            rows,
            weights,
            result,
            A_scale=None,
            B_scale=None,
            topk_weights=batches[forward].weights,
            sorted_token_ids=blocks[forward].rows,
            expert_ids=blocks[forward].experts,
            num_tokens_post_padded=blocks[forward].padded_rows,
            mul_routed_weight=is_down,
            top_k=1 if is_down else top_k,
            config=config._asdict(),
            compute_type=tl.bfloat16,
            use_fp8_w8a8=False,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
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
        for name, (config, sorts) in _list_variants(workload.shape, len(batches[0].tokens)).items():
            key = config.BLOCK_SIZE_M, sorts
            if key not in blocks:
                blocks[key] = [_cut_into_blocks(batch, *key) for batch in batches]
            shared = config, batches, blocks[key]
            gate_up[name] = _make_product(workload.gate_up, *shared, is_down=False)
            down[name] = _make_product(workload.down, *shared, is_down=True)
        return {
            "gate_up": gate_up,
            "activation": {"own": lambda _, rows: glue.activate(rows)},
            "down": down,
            "sum": {"own": lambda _, rows: glue.sum_rows(rows, top_k) if top_k > 1 else rows},
        }
