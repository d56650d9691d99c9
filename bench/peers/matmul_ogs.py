"""`matmul_ogs` of OpenAI's triton_kernels, with fused gather and SwiGLU, and its own scatter."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton

from bench import fetch
from bench.formats import BF16
from bench.peers import Stages, glue
from bench.weights import Weights
from bench.workload import Batch, Workload

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128
#: The scales' layout fixes a tile's warps, and those its columns. vLLM takes the first.
_MXFP4_WARPS = (8, 4)
#: The kernel reads a whole tile's scales without a mask, and stray bytes could be NaN.
_MXFP4_SCALES_PER_TILE = 4


class _Routed(NamedTuple):
    data: Any
    gather: Any
    scatter: Any


class _Operand(NamedTuple):
    """The weights as [E, K, N], and a `PrecisionConfig` that holds any scales."""

    values: Any
    precision: Any = None


class _Variant(NamedTuple):
    constraints: dict[str, int]
    #: Those that the scales are laid out for.
    warps: int | None = None


@cache
def _load(module: str) -> Any:
    return fetch.VLLM.load(f"triton_kernels.{module}")


def _convert_routing(batch: Batch) -> _Routed:
    """The package's own routing kernels need k to be a power of two; its GEMMs do not."""
    routing = _load("routing")
    order, counts = batch.sort_rows(), batch.count_rows().int()
    sources, places = order.int(), order.argsort().int()
    data = routing.RoutingData(
        gate_scal=batch.weights.flatten()[order],
        expt_hist=counts,
        n_expts_tot=len(counts),
        n_expts_act=batch.experts.shape[1],
        expt_data=routing.compute_expt_data_torch(counts, len(counts), len(order)),
    )
    return _Routed(data, routing.GatherIndx(sources, places), routing.ScatterIndx(places, sources))


def _lay_out(weights: Weights) -> dict[int | None, _Operand]:
    """By the number of warps. K stays contiguous, as wgmma likes it."""
    if weights.scales is None:
        return {None: _Operand(weights.values.mT)}
    tensor, layouts = _load("tensor"), _load("tensor_details.layout")
    values = tensor.wrap_torch_tensor(weights.values.mT, dtype=tensor.FP4)
    values = tensor.convert_layout(values, layouts.HopperMXValueLayout, mx_axis=1)
    padding = -weights.scales.shape[-1] % _MXFP4_SCALES_PER_TILE
    padded = tensor.wrap_torch_tensor(torch.nn.functional.pad(weights.scales, (0, padding)).mT)
    operands: dict[int | None, _Operand] = {}
    for warps in _MXFP4_WARPS:
        scales = tensor.convert_layout(
            padded, layouts.HopperMXScaleLayout, mx_axis=1, num_warps=warps
        )
        operands[warps] = _Operand(values, _load("matmul_ogs").PrecisionConfig(weight_scale=scales))
    return operands


def _list_taller_blocks(rows_per_expert: int) -> list[int]:
    """The package's tile just fits the average expert, so that up to half are read twice."""
    block = triton.next_power_of_2(max(1, 2 * rows_per_expert))
    return [block] if _SMALLEST_BLOCK < block <= _LARGEST_BLOCK else []


def _list_bf16_variants(rows_per_expert: int) -> dict[str, _Variant]:
    """The package's own choice, and the likely improvements on it."""
    variants = {"own": _Variant({}), "not persistent": _Variant({"is_persistent": False})}
    for block in _list_taller_blocks(rows_per_expert):
        variants[f"block_m={block}"] = _Variant({"block_m": block})
    return variants


def _list_mxfp4_variants(rows_per_expert: int) -> dict[str, _Variant]:
    """vLLM's choice, which never uses split-K, and the likely improvements on it."""
    whole = {"split_k": 1}
    choices = [whole]
    choices += [whole | {"block_m": block} for block in _list_taller_blocks(rows_per_expert)]
    if rows_per_expert >= _LARGEST_BLOCK:
        choices.append(whole | {"block_m": _LARGEST_BLOCK // 2})
    if rows_per_expert < _SMALLEST_BLOCK:
        choices += [{"split_k": 2}, {"split_k": 4}]
    variants: dict[str, _Variant] = {}
    for warps in _MXFP4_WARPS:
        for constraints in choices:
            name = " ".join(f"{key}={value}" for key, value in constraints.items())
            name += f" warps={warps}" + " (own)" * (not variants)
            variants[name] = _Variant(constraints, warps)
    return variants


def _multiply(
    variant: _Variant, rows: torch.Tensor, operands: dict[int | None, _Operand], **keywords: Any
) -> torch.Tensor:
    flags = _load("matmul_ogs_details.opt_flags")
    flags.reset_opt_flags_constraints()
    flags.update_opt_flags_constraints(variant.constraints)
    values, precision = operands[variant.warps]
    multiply = _load("matmul_ogs").matmul_ogs
    return multiply(rows, values, None, precision_config=precision, **keywords)


def _alternate_halves(gate_up: torch.Tensor) -> torch.Tensor:
    return torch.stack(gate_up.chunk(2, dim=1), dim=2).flatten(1, 2)


class MatmulOgs:
    logit_type = torch.float32

    def __init__(self, workload: Workload) -> None:
        package = _load("matmul_ogs")
        specs = package.FnSpecs("swiglu_of_pairs", glue.swiglu_of_pairs, ())
        self._activation = package.FusedActivation(specs, (), reduction_n=2)
        self._gate_up = _lay_out(workload.gate_up.apply(_alternate_halves))
        self._down = _lay_out(workload.down)
        self._workload = workload

    def make_stages(self, batches: list[Batch]) -> Stages:
        routed = [_convert_routing(batch) for batch in batches]

        def gate_up(variant: _Variant, forward: int, rows: torch.Tensor) -> torch.Tensor:
            data, gather, _ = routed[forward]
            extras = {"gather_indx": gather, "fused_activation": self._activation}
            return _multiply(variant, rows, self._gate_up, routing_data=data, **extras)

        def down(variant: _Variant, forward: int, rows: torch.Tensor) -> torch.Tensor:
            data, _, scatter = routed[forward]
            extras = {"scatter_indx": scatter, "gammas": data.gate_scal}
            return _multiply(variant, rows, self._down, routing_data=data, **extras)

        workload = self._workload
        list_variants = _list_bf16_variants if workload.format == BF16 else _list_mxfp4_variants
        variants = list_variants(batches[0].experts.numel() // workload.shape.experts)
        return {
            "gate_up": {name: partial(gate_up, variant) for name, variant in variants.items()},
            "down": {name: partial(down, variant) for name, variant in variants.items()},
        }
