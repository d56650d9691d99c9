"""Humming's quantised GEMMs, between Triton kernels that activate, quantise and sum."""

from functools import cache, partial
from typing import Any

import torch
from humming import dtypes
from humming.layer import HummingLayer
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.tune import get_heuristics_config

from bench.formats import FP8, MXFP4, MXFP4_FP8, W4A16
from bench.peers import Stages, Step, Value, glue
from bench.weights import Weights
from bench.workload import DTYPE, Batch, Workload

#: The multiples to which N and K are padded: vLLM's, and smaller ones.
_PADDINGS = ((256, 128), (128, 64))
#: With fewer rows to an expert, sorting the tokens first cannot pay.
_GROUPED_FROM_ROWS = 16
_INDEXED, _GROUPED = "indexed", "grouped_contiguous"


def _describe(weights: Weights, depth: int | None) -> tuple[Any, Any]:
    """The schemas of the weights and of the rows.  A group of 0 is a whole row."""
    options = {
        FP8: {"b_dtype": dtypes.float8e4m3, "weight_scale_group_size_n": FP8.block_rows},
        MXFP4: {"b_dtype": dtypes.float4e2m1, "bs_dtype": dtypes.float8e8m0},
        W4A16: {"b_dtype": dtypes.uint4},
    }[MXFP4 if weights.format == MXFP4_FP8 else weights.format]
    rows = HummingInputSchema(a_dtype=dtypes.bfloat16)
    if weights.format.gemm_bits == 8:
        group = depth if weights.format == FP8 else 0
        rows = HummingInputSchema(a_dtype=dtypes.float8e4m3, input_scale_group_size=group)
    return HummingWeightSchema(weight_scale_group_size=depth, **options), rows


def _make_layer(weights: Weights, depth: int | None, padding: tuple[int, int]) -> Any:
    experts, columns, row_bytes = weights.values.shape
    weight_schema, input_schema = _describe(weights, depth)
    with torch.device("meta"):
        layer = HummingLayer(
            shape_n=columns,
            shape_k=row_bytes * 8 // weights.format.value_bits,
            weight_config=weight_schema,
            input_config=input_schema,
            pad_n_to_multiple=padding[0],
            pad_k_to_multiple=padding[1],
            num_experts=experts,
            torch_dtype=DTYPE,
        )
    given = {"weight": weights.values, "weight_scale": weights.scales}
    tensors = {name: tensor.view(getattr(layer, name).dtype) for name, tensor in given.items()}
    layer.load_state_dict(tensors, strict=False, assign=True)
    layer.transform()
    return layer


def _make_gemm(layer: Any, kind: str, batches: list[Batch], is_down: bool) -> Step:
    """With the tile that Humming chooses. An indexed GEMM's result is in the order of slots."""
    num_rows, top_k = batches[0].experts.numel(), batches[0].experts.shape[1]
    config = get_heuristics_config(layer.humming_config, shape_m=num_rows, gemm_type=kind)

    def route(batch: Batch) -> dict[str, Any]:
        if kind == _GROUPED:
            return {"expert_layout": glue.sort_into_blocks(batch, 1).starts.long()}
        by = glue.sort_into_blocks(batch, config["block_shape"][0])
        return {
            "sorted_ids": by.slots,
            "expert_ids": by.block_experts,
            "num_tokens_padded": by.slots.new_tensor([by.size]),
            "top_k": 1 if is_down else top_k,
        }

    routings = [route(batch) for batch in batches]
    call = partial(
        layer, valid_shape_m=num_rows, compute_config={"gemm_type": kind}, tuning_config=config
    )

    def multiply(forward: int, value: Value) -> torch.Tensor:
        rows, scales = value if isinstance(value, tuple) else (value, None)
        return call(rows, input_scale=scales, **routings[forward])

    return multiply


class Humming:
    logit_type = torch.float32

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        # Where vLLM's multiples pad nothing, neither do the others.
        shape, (columns, depth) = workload.shape, _PADDINGS[0]
        pads = shape.hidden % columns or shape.width % depth
        self._layers = {
            padding: [
                _make_layer(weights, workload.block_depth, padding)
                for weights in (workload.gate_up, workload.down)
            ]
            for padding in (_PADDINGS if pads else _PADDINGS[:1])
        }

    def _make_step(self, layers: list[Any], kind: str, batches: list[Batch]) -> Step:
        workload = self._workload
        depth = workload.block_depth if workload.format == FP8 else None
        orders = [glue.sort_into_blocks(one, 1) if kind == _GROUPED else None for one in batches]

        # Not before the first run, so that a variant without a tile costs only itself.
        @cache
        def get_gemm(is_down: bool) -> Step:
            return _make_gemm(layers[is_down], kind, batches, is_down)

        def run(forward: int, tokens: torch.Tensor) -> torch.Tensor:
            by, gate_up, down = orders[forward], get_gemm(False), get_gemm(True)
            if workload.format.gemm_bits == 8:
                quantise, shape = partial(glue.quantise, overlaps=True), workload.shape
                rows = quantise(tokens, depth or shape.hidden, activates=False, into=by)
                rows = quantise(gate_up(forward, rows), depth or shape.width, activates=True)
                rows = down(forward, rows)
            else:
                rows = gate_up(forward, glue.scatter(tokens, by, overlaps=True) if by else tokens)
                rows = down(forward, glue.activate(rows, overlaps=True))
            places, weights = by.places if by else None, batches[forward].weights
            return glue.sum_rows(rows, workload.shape.top_k, places, weights, overlaps=True)

        return run

    def make_stages(self, batches: list[Batch]) -> Stages:
        kinds = [_INDEXED, _GROUPED] if batches[0].mean_rows >= _GROUPED_FROM_ROWS else [_INDEXED]
        return {
            "experts": {
                f"{kind} padding={columns}x{depth}": self._make_step(layers, kind, batches)
                for (columns, depth), layers in self._layers.items()
                for kind in kinds
            }
        }
