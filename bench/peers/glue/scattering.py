"""Copies each token to its sorted rows."""

import torch
import triton
import triton.language as tl

from bench.peers.glue.launching import await_inputs, launch
from bench.peers.glue.sorting import Sorted


@triton.jit(do_not_specialize=["num_tokens"])
def _scatter(
    source: tl.tensor,
    places: tl.tensor,
    target: tl.tensor,
    num_tokens: tl.int32,
    copies: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    await_inputs(overlaps)
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    token, column = at // width, at % width
    inside = token < num_tokens
    value = tl.load(source + at, inside)
    for copy in tl.static_range(copies):
        row = tl.load(places + token * copies + copy, inside).to(tl.int64)
        tl.store(target + row * width + column, value, inside)


def scatter(tokens: torch.Tensor, into: Sorted, overlaps: bool = False) -> torch.Tensor:
    num_tokens, width = tokens.shape
    result = tokens.new_empty(into.size, width)
    sizes = num_tokens, len(into.places) // num_tokens, width
    launch(_scatter, tokens.numel(), tokens, into.places, result, *sizes, overlaps=overlaps)
    return result
