"""Expands the quantised matrices of `Experts` to floats with torch's own ops."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moe_mlir._config import Format

#: For each of eight neighbours, its place in their word.
_PLACES = {"columns": (0, 1, 2, 3, 4, 5, 6, 7), "awq": (0, 4, 1, 5, 2, 6, 3, 7)}
_BITS = {"int4": 4, "int8": 8}
_WORDS_OF_ONES = {"int4": 0x11111111, "int8": 0x01010101}


def _split_words(words: Tensor, dim: int, format: Format) -> Tensor:
    bits = _BITS[format.codec]
    places = _PLACES[format.packing][: 32 // bits]
    shifts = bits * torch.tensor(places, dtype=torch.int32, device=words.device)
    fields = words.movedim(dim, -1)[..., None] >> shifts & ((1 << bits) - 1)
    return fields.flatten(-2).movedim(-1, dim)


def _number_blocks(count: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) // (size or count)


def decode(
    tensors: Mapping[str, Tensor],
    matrix: str,
    format: Format,
    shape: Sequence[int],
    projections: int,
    dtype: torch.dtype,
) -> Tensor:
    """For fp8, int8, and integers in words. Blocks of rows start anew with each projection."""
    values, scales = tensors[matrix], tensors[f"{matrix}_scales"]
    zeros, groups = tensors.get(f"{matrix}_zeros"), tensors.get(f"{matrix}_groups")
    rows = _number_blocks(shape[1] // projections, format.block[0], values.device)
    rows = torch.cat(
        [rows + index * scales.shape[1] // projections for index in range(projections)]
    )
    columns = _number_blocks(shape[2], format.block[1], values.device)
    floats = torch.empty(tuple(shape), dtype=dtype, device=values.device)
    # One expert at a time, as each step takes four bytes for a weight.
    for index, codes in enumerate(values):
        blocks = rows[:, None], columns if groups is None else groups[index]
        if codes.dtype is torch.int32:
            codes = _split_words(codes, int(format.packing == "columns"), format)
            if zeros is None:
                codes = codes - (1 << (_BITS[format.codec] - 1))
            else:
                words = zeros[index] + _WORDS_OF_ONES[format.codec] * format.zeros_less_one
                codes = codes - _split_words(words, 0, format)[blocks]
        floats[index] = codes.float() * scales[index].float()[blocks]
    return floats
