"""The optional peers' GEMMs in torch. Each demands the layouts that its package documents."""

from types import SimpleNamespace

import torch

from bench.formats import FP8, MXFP4, W4A16
from bench.weights import Weights


def _widen(values, scales):
    return values.float() * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)


def _blank(*size):
    """Whatever a kernel leaves unwritten may be NaN."""
    return torch.full(size, torch.nan, dtype=torch.bfloat16)


class DeepGemm:
    def set_pdl(self, _):
        pass

    def set_mk_alignment_for_contiguous_layout(self, alignment):
        self.alignment = alignment

    def _read(self, a, b, disable_ue8m0_cast):
        (values, scales), weights = a, Weights(FP8, *b)
        assert disable_ue8m0_cast
        assert scales.mT.is_contiguous()
        assert scales.shape[-2] % 4 == 0
        return _widen(values, scales), torch.stack([*map(weights.decode, range(len(b[0])))])

    def m_grouped_bf16_gemm_nt_contiguous(self, a, b, d, experts):
        assert (experts.dtype, len(experts)) == (torch.int32, len(a))
        for start in range(0, len(a), self.alignment):
            rows = slice(start, start + self.alignment)
            d[rows] = a[rows].float() @ b[max(0, experts[start])].float().T

    def m_grouped_bf16_gemm_nt_masked(self, a, b, d, counts, expected):
        assert counts.dtype == torch.int32
        assert expected > 0
        d.fill_(torch.nan)
        for expert, count in enumerate(counts):
            d[expert, :count] = a[expert, :count].float() @ b[expert].float().T

    def m_grouped_fp8_gemm_nt_contiguous(self, a, b, *rest, disable_ue8m0_cast):
        self.m_grouped_bf16_gemm_nt_contiguous(*self._read(a, b, disable_ue8m0_cast), *rest)

    def m_grouped_fp8_gemm_nt_masked(self, a, b, *rest, disable_ue8m0_cast):
        self.m_grouped_bf16_gemm_nt_masked(*self._read(a, b, disable_ue8m0_cast), *rest)


class FlashInfer:
    def interleave(self, weights):
        return weights

    def _list_tiles(self, experts, ends, slots, count, height):
        for tensor in (experts, ends, slots, count):
            assert (tensor.dtype, tensor.is_contiguous()) == (torch.int32, True)
        assert len(slots) == count * height
        return [(experts[tile], slice(tile * height, ends[tile])) for tile in range(count)]

    def gate_up(self, tokens, weights, *tiles, topk, permuted_m, tile_shape_mn, swizzle_size):
        result = _blank(permuted_m, weights.shape[1] // 2)
        for expert, rows in self._list_tiles(*tiles, tile_shape_mn[0]):
            gate, up = (tokens[tiles[2][rows] // topk] @ weights[expert].T).chunk(2, dim=1)
            result[rows] = torch.nn.functional.silu(gate) * up
        return result

    def down(self, hidden, weights, *rest, topk, tile_shape_mn, cluster_shape_mn, raster_along_m):
        *tiles, scales, output = rest
        for expert, rows in self._list_tiles(*tiles, tile_shape_mn[0]):
            slots = tiles[2][rows]
            result = hidden[rows] @ weights[expert].T * scales.flatten()[slots, None]
            output[slots // topk] += result.bfloat16()
        return output


class _HummingLayer(torch.nn.Module):
    _KINDS = (
        ("float8e4m3", FP8, torch.float8_e4m3fn, torch.float32),
        ("float4e2m1", MXFP4, torch.uint8, torch.float8_e8m0fnu),
        ("uint4", W4A16, torch.uint8, torch.bfloat16),
    )

    def __init__(self, shape_n, shape_k, weight_config, input_config, num_experts, **_):
        super().__init__()
        [(self.format, self.value_type, scale_type)] = (
            kind[1:] for kind in self._KINDS if kind[0] == weight_config.b_dtype
        )
        self.has_fp8_rows = input_config.a_dtype == "float8e4m3"
        self.input_group = getattr(input_config, "input_scale_group_size", 0)
        assert self.input_group == (128 if self.format == FP8 else 0)
        words = shape_k * self.format.value_bits // 32
        rows = shape_n // getattr(weight_config, "weight_scale_group_size_n", 1)
        groups = shape_k // weight_config.weight_scale_group_size
        self.weight = torch.nn.Buffer(torch.empty(num_experts, shape_n, words, dtype=torch.int32))
        self.weight_scale = torch.nn.Buffer(
            torch.empty(num_experts, rows, groups, dtype=scale_type)
        )

    def transform(self):
        scales = self.weight_scale.view(torch.uint8) if self.format == MXFP4 else self.weight_scale
        self.humming_config = Weights(self.format, self.weight.view(self.value_type), scales)

    def forward(self, rows, input_scale, valid_shape_m, compute_config, tuning_config, **routing):
        assert (input_scale is not None) == self.has_fp8_rows
        if self.has_fp8_rows:
            assert input_scale.shape[1] * (self.input_group or rows.shape[1]) == rows.shape[1]
        rows = rows.float() if input_scale is None else _widen(rows, input_scale)
        result, decode = _blank(valid_shape_m, self.weight.shape[1]), self.humming_config.decode
        if compute_config["gemm_type"] == "indexed":
            blocks = routing["sorted_ids"].view(-1, tuning_config["block_shape"][0])
            assert routing["num_tokens_padded"] == blocks.numel()
            for expert, block in zip(routing["expert_ids"], blocks, strict=True):
                slots = block[block < len(rows) * routing["top_k"]]
                result[slots] = (rows[slots // routing["top_k"]] @ decode(expert).T).bfloat16()
        else:
            for expert, (start, end) in enumerate(routing["expert_layout"].unfold(0, 2, 1)):
                result[start:end] = rows[start:end] @ decode(expert).T
        return result


def _choose_tile(weights, shape_m, gemm_type):
    """The two GEMMs' tiles differ in height."""
    return {"block_shape": (8 if weights.values.shape[1] > 256 else 24, 128, 128)}


_TYPES = ("bfloat16", "float4e2m1", "float8e4m3", "float8e8m0", "uint4")
HUMMING_MODULES = {
    "humming": SimpleNamespace(dtypes=SimpleNamespace(**{name: name for name in _TYPES})),
    "humming.layer": SimpleNamespace(HummingLayer=_HummingLayer),
    "humming.schema": SimpleNamespace(
        HummingInputSchema=SimpleNamespace, HummingWeightSchema=SimpleNamespace
    ),
    "humming.tune": SimpleNamespace(get_heuristics_config=_choose_tile),
}
