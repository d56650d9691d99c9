"""Sorts a batch's rows by expert, with padding. A row's slot is its `token * k + choice`."""

from dataclasses import dataclass

import torch

from bench.workload import Batch


@dataclass(frozen=True)
class Sorted:
    """All tensors are int32, as the kernels take them."""

    places: torch.Tensor  # [T * k]: each slot's sorted row
    slots: torch.Tensor  # [size]: each sorted row's slot, or T * k for padding
    experts: torch.Tensor  # [size]: each sorted row's expert, or -1 for padding
    counts: torch.Tensor  # [E]: each expert's rows, without padding
    starts: torch.Tensor  # [E + 1]: each expert's first row, and then the size
    block_experts: torch.Tensor  # [blocks]: the expert of each block's first row
    block_ends: torch.Tensor  # [blocks]: the row at which each block's padding starts

    @property
    def size(self) -> int:
        return len(self.slots)


def _sort(batch: Batch, rooms: torch.Tensor, block: int) -> Sorted:
    """`rooms` has each expert's rows with their padding, which are whole blocks."""
    order, counts = batch.sort_rows(), batch.count_rows()
    chosen = batch.experts.flatten()
    starts = torch.nn.functional.pad(rooms.cumsum(0), (1, 0))
    padding_before = starts[1:] - rooms - (counts.cumsum(0) - counts)
    places = order.argsort() + padding_before[chosen]
    slots = chosen.new_full((int(starts[-1]),), len(chosen))
    slots[places] = torch.arange(len(chosen), device=chosen.device)
    experts = torch.full_like(slots, -1)
    experts[places] = chosen
    blocks = experts.view(-1, block)
    ends = block * torch.arange(len(blocks), device=chosen.device) + (blocks >= 0).sum(1)
    tensors = places, slots, experts, counts, starts, blocks[:, 0], ends
    return Sorted(*(tensor.int().contiguous() for tensor in tensors))


def sort_into_blocks(batch: Batch, block: int) -> Sorted:
    """Pads each expert's rows to a multiple of `block`."""
    counts = batch.count_rows()
    return _sort(batch, counts + -counts % block, block)


def sort_into_slabs(batch: Batch, slab: int) -> Sorted:
    """Gives every expert one block of `slab` rows, which must hold the busiest."""
    return _sort(batch, torch.full_like(batch.count_rows(), slab), slab)
