"""Quantises the experts' matrices on their device, and dequantises them for the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch

from bench.formats import BF16, FP8, INT8, MXFP4, MXFP4_FP8, W4A16, Format

_Map = Callable[[torch.Tensor], torch.Tensor]

_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_MANTISSA_BITS = 23


class _Codec(NamedTuple):
    #: From each block's largest magnitude to its scale as stored.
    make_scales: _Map
    #: From values over their scales to what is stored, and back.
    encode: _Map
    decode: _Map = torch.Tensor.float
    read_scales: _Map = torch.Tensor.float


def _pack(nibbles: torch.Tensor) -> torch.Tensor:
    """Of two neighbours, the first takes a byte's low half."""
    nibbles = nibbles.to(torch.uint8)
    return nibbles[..., 0::2] + 16 * nibbles[..., 1::2]


def _unpack(pairs: torch.Tensor) -> torch.Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).int()


@cache
def _list_fp4(device: torch.device) -> torch.Tensor:
    return torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)], device=device)


def _encode_fp4(values: torch.Tensor) -> torch.Tensor:
    middles = values.new_tensor([(a + b) / 2 for a, b in pairwise(_FP4_MAGNITUDES)])
    indices = torch.bucketize(values.abs(), middles, out_int32=True)
    return _pack(torch.where(values < 0, indices + len(_FP4_MAGNITUDES), indices))


def _make_exponents(peaks: torch.Tensor) -> torch.Tensor:
    """Rounds the scale up to a power of two, whose exponent has float32's bias."""
    bits = (peaks / _FP4_MAGNITUDES[-1]).view(torch.int32)
    return ((bits + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS).to(torch.uint8)


_CODECS = {
    FP8: _Codec(lambda peaks: peaks / _LARGEST_FP8, lambda values: values.to(torch.float8_e4m3fn)),
    INT8: _Codec(
        lambda peaks: (peaks / 127).bfloat16(),
        lambda values: values.round_().clamp_(-127, 127).to(torch.int8),
    ),
    MXFP4: _Codec(
        _make_exponents,
        _encode_fp4,
        lambda pairs: _list_fp4(pairs.device)[_unpack(pairs)],
        lambda exponents: (exponents.int() << _MANTISSA_BITS).view(torch.float32),
    ),
    W4A16: _Codec(
        lambda peaks: (peaks / 7.5).bfloat16(),
        lambda values: _pack(values.round_().clamp_(-8, 7).add_(8)),
        lambda pairs: _unpack(pairs).float() - 8,
    ),
}
_CODECS[MXFP4_FP8] = _CODECS[MXFP4]


def _cut_into_blocks(matrices: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Views [..., N, K] as [..., rows, N / rows, columns, K / columns]."""
    return matrices.view(*matrices.shape[:-2], rows, matrices.shape[-2] // rows, columns, -1)


@dataclass(frozen=True)
class Weights:
    """One [N, K] matrix for each expert."""

    format: Format
    values: torch.Tensor  # [E, N, K], or [E, N, K / 2] bytes of 4-bit pairs
    scales: torch.Tensor | None = None  # [E, blocks along N, blocks along K]

    def decode(self, expert: int) -> torch.Tensor:
        """Exactly, in float32."""
        if self.scales is None:
            return self.values[expert].float()
        codec = _CODECS[self.format]
        values, scales = codec.decode(self.values[expert]), codec.read_scales(self.scales[expert])
        return (_cut_into_blocks(values, *scales.shape) * scales[:, None, :, None]).view_as(values)

    def apply(self, rearrange: _Map) -> "Weights":
        """Selects or reorders experts or rows, in the values and the scales alike."""
        scales = None if self.scales is None else rearrange(self.scales)
        return Weights(self.format, rearrange(self.values), scales)


def quantise(matrices: torch.Tensor, format: Format, block_depth: int | None) -> Weights:
    """Rounds to the nearest value, with scales that just cover each block."""
    if format == BF16:
        return Weights(format, matrices)
    codec, (_, rows, depth) = _CODECS[format], matrices.shape
    blocks = _cut_into_blocks(matrices, rows // format.block_rows, depth // (block_depth or depth))
    scales = codec.make_scales(blocks.abs().amax(4).amax(2).float())
    scaled = blocks.float().div_(codec.read_scales(scales)[:, :, None, :, None])
    return Weights(format, codec.encode(scaled.view_as(matrices)), scales)
