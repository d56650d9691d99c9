"""DeepGEMM's grouped GEMMs, between Triton kernels that scatter, activate, quantise and sum."""

from functools import partial
from typing import NamedTuple

import torch
import triton

from bench import fetch
from bench.peers import Stages, Value, glue
from bench.weights import Weights
from bench.workload import DTYPE, Batch, Workload

#: By the rows that an expert has on average.
_FEW_ROWS, _MANY_ROWS = 32, 128
_TALLEST_TILE = 128
#: Every expert gets room for the busiest one's rows, which skew would make gigabytes.
_LARGEST_SLAB = 256


class _Layout(NamedTuple):
    """In the contiguous layout an expert has whole blocks of rows, and in the masked just one."""

    block: int
    is_masked: bool = False

    @property
    def name(self) -> str:
        return "masked" if self.is_masked else f"contiguous alignment={self.block}"

    def sort(self, batch: Batch) -> glue.Sorted:
        return (glue.sort_into_slabs if self.is_masked else glue.sort_into_blocks)(
            batch, self.block
        )


def _list_layouts(batches: list[Batch]) -> list[_Layout]:
    """The alignment is also the tile's height. DeepGEMM chooses all else."""
    rows = batches[0].mean_rows
    layouts = [_Layout(64), _Layout(16 if rows < _FEW_ROWS else _TALLEST_TILE)]
    busiest = max(int(batch.count_rows().max()) for batch in batches)
    if 1 <= rows <= _MANY_ROWS and busiest <= _LARGEST_SLAB:
        layouts.append(_Layout(busiest + -busiest % _TALLEST_TILE, is_masked=True))
    return layouts


class DeepGemm:
    logit_type = torch.float32

    def __init__(self, workload: Workload) -> None:
        self._package = fetch.VLLM.load("deep_gemm")
        self._package.set_pdl(True)
        self._workload = workload

    def _multiply_contiguous(self, value: Value, weights: Weights, by: glue.Sorted) -> torch.Tensor:
        result = weights.values.new_empty(by.size, weights.values.shape[1], dtype=DTYPE)
        if isinstance(value, tuple):
            operands = (value[0], value[1][0]), (weights.values, weights.scales)
            # After Hopper it would round the scales to powers of two, which is other arithmetic.
            self._package.m_grouped_fp8_gemm_nt_contiguous(
                *operands, result, by.experts, disable_ue8m0_cast=True
            )
        else:
            multiply = self._package.m_grouped_bf16_gemm_nt_contiguous
            multiply(value, weights.values, result, by.experts)
        return result

    def _multiply_masked(self, value: Value, weights: Weights, by: glue.Sorted) -> torch.Tensor:
        experts, columns, depth = weights.values.shape
        result = weights.values.new_empty(experts, by.size // experts, columns, dtype=DTYPE)
        rest = result, by.counts, triton.cdiv(len(by.places), experts)
        if isinstance(value, tuple):
            rows = value[0].view(experts, -1, depth), value[1]
            self._package.m_grouped_fp8_gemm_nt_masked(
                rows, (weights.values, weights.scales), *rest, disable_ue8m0_cast=True
            )
        else:
            multiply = self._package.m_grouped_bf16_gemm_nt_masked
            multiply(value.view(experts, -1, depth), weights.values, *rest)
        return result.flatten(0, 1)

    def _run(
        self, layout: _Layout, routed: list[tuple[Batch, glue.Sorted]], forward: int, tokens: Value
    ) -> torch.Tensor:
        workload, (batch, by) = self._workload, routed[forward]
        alignment = _TALLEST_TILE if layout.is_masked else layout.block
        self._package.set_mk_alignment_for_contiguous_layout(alignment)
        multiply = self._multiply_masked if layout.is_masked else self._multiply_contiguous
        if depth := workload.block_depth:
            # DeepGEMM would spend a kernel on transposing scales that are not column-major.
            slab = layout.block if layout.is_masked else by.size
            quantise = partial(glue.quantise, depth=depth, into=by, slab=slab, overlaps=True)
            rows = multiply(quantise(tokens, activates=False), workload.gate_up, by)
            rows = multiply(quantise(rows, activates=True), workload.down, by)
        else:
            rows = multiply(glue.scatter(tokens, by, overlaps=True), workload.gate_up, by)
            rows = multiply(glue.activate(rows, by.places, overlaps=True), workload.down, by)
        return glue.sum_rows(rows, workload.shape.top_k, by.places, batch.weights, overlaps=True)

    def make_stages(self, batches: list[Batch]) -> Stages:
        # One stage, since the layout binds both GEMMs.
        return {
            "experts": {
                layout.name: partial(self._run, layout, [(b, layout.sort(b)) for b in batches])
                for layout in _list_layouts(batches)
            }
        }
