"""`torch._grouped_mm`, between Triton kernels that gather, activate and sum."""

import torch

from bench.peers import Stages, glue
from bench.workload import Batch, Workload


class GroupedMm:
    logit_type = torch.float32

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def make_stages(self, batches: list[Batch]) -> Stages:
        top_k = self._workload.shape.top_k
        gate_up, down = self._workload.gate_up.values.mT, self._workload.down.values.mT
        orders = [glue.sort_into_blocks(batch, 1) for batch in batches]
        sources = [order.slots // top_k for order in orders]
        places = [order.places for order in orders]
        ends = [order.starts[1:].clone() for order in orders]

        def run(forward: int, tokens: torch.Tensor) -> torch.Tensor:
            rows = glue.sum_rows(tokens, 1, sources[forward])
            rows = glue.activate(torch._grouped_mm(rows, gate_up, ends[forward]))
            rows = torch._grouped_mm(rows, down, ends[forward])
            return glue.sum_rows(rows, top_k, places[forward], batches[forward].weights)

        return {"experts": {"own": run}}
