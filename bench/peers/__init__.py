"""The implementations that moe-run is compared with."""

import importlib
from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch

from bench.workload import Batch, Workload

#: Rows, or between two stages their quantised values and their scales.
Value: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
#: Takes a forward's index, and its tokens or the result of the stage before.
Step = Callable[[int, Value], Value]
#: The stages in order. Each has variants, which give the same result and of which one is chosen.
Stages = dict[str, dict[str, Step]]


class Peer(Protocol):
    #: What the peer rounds logits to, which decides how near a tie is too near.
    logit_type: torch.dtype

    def make_stages(self, batches: list[Batch]) -> Stages:
        """Does all the work that is not timed."""


_CLASSES = {
    "vllm": ("fused_moe", "FusedMoe"),
    "triton_kernels": ("matmul_ogs", "MatmulOgs"),
    "grouped_mm": ("grouped_mm", "GroupedMm"),
    "deep_gemm": ("deep_gemm", "DeepGemm"),
    "humming": ("humming", "Humming"),
    "flashinfer": ("flashinfer", "FlashInfer"),
    "transformers": ("sparse_block", "SparseBlock"),
}


def load(name: str) -> Callable[[Workload], Peer]:
    """Imports a peer only when it is wanted, as each needs other packages."""
    module, attribute = _CLASSES[name]
    make: Callable[[Workload], Peer] = getattr(
        importlib.import_module(f"{__name__}.{module}"), attribute
    )
    return make
