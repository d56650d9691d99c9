"""The weighted sum of each token's rows."""

import torch
import triton
import triton.language as tl

from bench.peers.glue.launching import await_inputs, launch


@triton.jit(do_not_specialize=["num_rows"])
def _sum_rows(
    source: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    target: tl.tensor,
    num_rows: tl.int32,
    terms: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    await_inputs(overlaps)
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    row, column = at // width, at % width
    inside = row < num_rows
    total = tl.zeros((block,), tl.float32)
    for term in tl.static_range(terms):
        slot = row * terms + term
        index = slot
        if indices is not None:
            index = tl.load(indices + slot, inside).to(tl.int64)
        value = tl.load(source + index * width + column, inside).to(tl.float32)
        if weights is not None:
            value *= tl.load(weights + slot, inside)
        total += value
    tl.store(target + at, total, inside)


def sum_rows(
    rows: torch.Tensor,
    terms: int,
    indices: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    overlaps: bool = False,
) -> torch.Tensor:
    """`result[t]` is the sum of `weights[s] * rows[indices[s]]` over the t-th run of `terms` s."""
    num_rows, width = len(rows if indices is None else indices) // terms, rows.shape[1]
    result = rows.new_empty(num_rows, width)
    arguments = rows, indices, weights, result, num_rows, terms, width
    launch(_sum_rows, result.numel(), *arguments, overlaps=overlaps)
    return result
