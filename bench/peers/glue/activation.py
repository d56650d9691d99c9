"""SwiGLU."""

import torch
import triton
import triton.language as tl

from bench.peers.glue.launching import await_inputs, launch


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1 + tl.exp(-gate)) * up


# triton_kernels appends the `repr` to a kernel's name, in which dots are not allowed.
@triton.jit(repr=lambda _: "swiglu")
def swiglu_of_pairs(tile: tl.tensor) -> tl.tensor:
    """The activation of a tile whose columns alternate between gate and up."""
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return swiglu(gate, up)


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    source: tl.tensor,
    places: tl.tensor,
    target: tl.tensor,
    num_rows: tl.int32,
    width: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    await_inputs(overlaps)
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    row, column = at // width, at % width
    inside = row < num_rows
    if places is not None:
        row = tl.load(places + row, inside).to(tl.int64)
        at = row * width + column
    gates = source + row * (2 * width) + column
    gate = tl.load(gates, inside).to(tl.float32)
    up = tl.load(gates + width, inside).to(tl.float32)
    tl.store(target + at, swiglu(gate, up), inside)


def activate(
    gate_up: torch.Tensor, places: torch.Tensor | None = None, overlaps: bool = False
) -> torch.Tensor:
    """SwiGLU of rows whose first half is the gate."""
    num_rows, width = len(gate_up if places is None else places), gate_up.shape[1] // 2
    result = gate_up.new_empty(len(gate_up), width)
    launch(_activate, num_rows * width, gate_up, places, result, num_rows, width, overlaps=overlaps)
    return result
