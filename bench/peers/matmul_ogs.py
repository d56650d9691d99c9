"""`matmul_ogs` of OpenAI's triton_kernels, with fused gather and SwiGLU, and its own scatter."""

import importlib
import sys
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton

from bench.fetch import FOLDER
from bench.peers import Stages, glue
from bench.workload import Batch, Workload

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128


class _Routed(NamedTuple):
    data: Any
    gather: Any
    scatter: Any


@cache
def _load(module: str) -> Any:
    if str(FOLDER) not in sys.path:
        sys.path.insert(0, str(FOLDER))
    return importlib.import_module(f"triton_kernels.{module}")


def _convert_routing(batch: Batch) -> _Routed:
    """The package's own routing kernels need k to be a power of two; its products do not."""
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


def _list_constraints(rows_per_expert: int) -> dict[str, dict[str, int]]:
    """The package's own choice, and the likely improvements on it."""
    variants: dict[str, dict[str, int]] = {"own": {}, "not persistent": {"is_persistent": False}}
    # Its tile just fits the average expert, so that up to half of them are read twice.
    block = triton.next_power_of_2(max(1, 2 * rows_per_expert))
    if _SMALLEST_BLOCK < block <= _LARGEST_BLOCK:
        variants[f"block_m={block}"] = {"block_m": block}
    return variants


def _multiply(constraints: dict[str, int], *arguments: Any, **keywords: Any) -> torch.Tensor:
    flags = _load("matmul_ogs_details.opt_flags")
    flags.reset_opt_flags_constraints()
    flags.update_opt_flags_constraints(constraints)
    return _load("matmul_ogs").matmul_ogs(*arguments, **keywords)


class MatmulOgs:
    logit_type = torch.float32

    def __init__(self, workload: Workload) -> None:
        package = _load("matmul_ogs")
        specs = package.FnSpecs("swiglu_of_pairs", glue.swiglu_of_pairs, ())
        self._activation = package.FusedActivation(specs, (), reduction_n=2)
        # Gate and up alternate, and K stays contiguous, as wgmma likes it.
        self._gate_up = torch.stack(workload.gate_up.chunk(2, dim=1), dim=2).flatten(1, 2).mT
        self._down = workload.down.mT

    def make_stages(self, batches: list[Batch]) -> Stages:
        routed = [_convert_routing(batch) for batch in batches]

        def gate_up(constraints: dict[str, int], forward: int, rows: torch.Tensor) -> torch.Tensor:
            data, gather, _ = routed[forward]
            extras = {"gather_indx": gather, "fused_activation": self._activation}
            return _multiply(constraints, rows, self._gate_up, None, data, **extras)

        def down(constraints: dict[str, int], forward: int, rows: torch.Tensor) -> torch.Tensor:
            data, _, scatter = routed[forward]
            extras = {"scatter_indx": scatter, "gammas": data.gate_scal}
            return _multiply(constraints, rows, self._down, None, data, **extras)

        variants = _list_constraints(batches[0].experts.numel() // len(self._down))
        return {
            "gate_up": {name: partial(gate_up, flags) for name, flags in variants.items()},
            "down": {name: partial(down, flags) for name, flags in variants.items()},
        }
