"""FlashInfer's bf16 MoE for Hopper: a GEMM that gathers and activates, and one that sums."""

from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from bench.peers import Stages, flashinfer_source, glue
from bench.workload import Batch, Workload


class _GateUp(NamedTuple):
    columns: int
    swizzle: int = 1


class _Down(NamedTuple):
    columns: int
    cluster: int = 1
    along_m: bool = False


class _Tactic(NamedTuple):
    rows: int
    gate_up: _GateUp
    down: _Down

    @property
    def name(self) -> str:
        gate_up = f"{self.rows}x{self.gate_up.columns} swizzle={self.gate_up.swizzle}"
        down = f"{self.rows}x{self.down.columns} cluster={self.down.cluster}"
        return f"{gate_up}, {down}" + " along M" * self.down.along_m


class _Routed(NamedTuple):
    weights: torch.Tensor
    size: int
    #: Each tile's expert and end, each row's slot, and the number of tiles.
    tiles: tuple[torch.Tensor, ...]


#: By the rows that an expert has on average. Between these, both heights are tried.
_TALL_FROM_ROWS, _SHORT_UP_TO_ROWS = 32, 256
#: FlashInfer's own tuner walks the tiles along M only up to this I.
_NARROW = 384


def _list_tactics(mean_rows: float, width: int) -> list[_Tactic]:
    tactics = []
    if mean_rows <= _SHORT_UP_TO_ROWS:
        pairs = product([_GateUp(128), _GateUp(64)], [_Down(128), _Down(64)])
        tactics += [_Tactic(64, *pair) for pair in pairs]
    if mean_rows >= _TALL_FROM_ROWS:
        downs = [_Down(256), _Down(256, cluster=2), _Down(128)]
        if width <= _NARROW:
            downs.append(_Down(256, along_m=True))
        pairs = product([_GateUp(256), _GateUp(256, swizzle=8), _GateUp(128, swizzle=8)], downs)
        tactics += [_Tactic(128, *pair) for pair in pairs]
    return tactics


def _route(batch: Batch, rows: int) -> _Routed:
    by = glue.sort_into_blocks(batch, rows)
    count = by.slots.new_tensor([by.size // rows])
    return _Routed(batch.weights, by.size, (by.block_experts, by.block_ends, by.slots, count))


class FlashInfer:
    logit_type = torch.float32

    def __init__(self, workload: Workload) -> None:
        self._kernels = flashinfer_source.load()
        self._gate_up = self._kernels.interleave(workload.gate_up.values)
        self._down = workload.down.values
        self._shape = workload.shape
        self._side_stream = torch.cuda.Stream()

    def _run(
        self, tactic: _Tactic, routed: list[_Routed], forward: int, tokens: torch.Tensor
    ) -> torch.Tensor:
        weights, size, tiles = routed[forward]
        output, stream = torch.empty_like(tokens), torch.cuda.current_stream()
        # The second GEMM adds to the output, which FlashInfer too clears beside the first.
        self._side_stream.wait_stream(stream)
        with torch.cuda.stream(self._side_stream):
            output.zero_()
        try:
            rows = self._kernels.gate_up(
                tokens,
                self._gate_up,
                *tiles,
                topk=self._shape.top_k,
                permuted_m=size,
                tile_shape_mn=(tactic.rows, tactic.gate_up.columns),
                swizzle_size=tactic.gate_up.swizzle,
            )
        finally:
            stream.wait_stream(self._side_stream)
        return self._kernels.down(
            rows,
            self._down,
            *tiles,
            weights,
            output,
            topk=self._shape.top_k,
            tile_shape_mn=(tactic.rows, tactic.down.columns),
            cluster_shape_mn=(1, tactic.down.cluster),
            raster_along_m=tactic.down.along_m,
        )

    def make_stages(self, batches: list[Batch]) -> Stages:
        tactics = _list_tactics(batches[0].mean_rows, self._shape.width)
        heights = {tactic.rows for tactic in tactics}
        routed = {rows: [_route(batch, rows) for batch in batches] for rows in heights}
        # One stage, since the tiles' height binds both GEMMs.
        return {"experts": {one.name: partial(self._run, one, routed[one.rows]) for one in tactics}}
