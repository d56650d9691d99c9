"""Traces a pipelined forward on two ranks, to show what overlaps: `python3 -m bench.overlap`.

The ranks take a GPU each, or share the only one. Then NCCL goes through sockets and the ranks take
turns, so the order of the kernels means something and their times do not.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.suites import SHAPES
from bench.tables import format_table

_RANKS = 2
_SHAPE = SHAPES["qwen3-30b"]


@dataclass(frozen=True, order=True)
class Kernel:
    start: float
    end: float
    name: str

    @property
    def is_nccl(self) -> bool:
        return self.name.startswith("nccl")

    def overlaps(self, other: "Kernel") -> bool:
        return self.start < other.end and other.start < self.end


def read_kernels(trace: Any) -> list[Kernel]:
    """Those of a trace in Chrome's format, in the order in which they start."""
    return sorted(
        Kernel(e["ts"], e["ts"] + e["dur"], e["name"].split("(")[0])
        for e in trace["traceEvents"]
        if e.get("cat") == "kernel"
    )


def render(kernels: Sequence[Kernel]) -> str:
    """A row for each of NCCL's kernels, with ours that ran beside it."""
    origin = kernels[0].start
    rows = []
    for exchange in (kernel for kernel in kernels if kernel.is_nccl):
        beside = [k.name for k in kernels if not k.is_nccl and k.overlaps(exchange)]
        times = (f"{time - origin:.0f}" for time in (exchange.start, exchange.end))
        rows.append([exchange.name, *times, ", ".join(beside)])
    return format_table(["NCCL's kernel", "From µs", "To µs", "Ours beside it"], rows)


def _trace(rank: int, options: argparse.Namespace, folder: str) -> None:
    import torch
    import torch.distributed as dist

    from moe_mlir import Layer, Options

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=_RANKS)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.manual_seed(0)

    def draw(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16, device="cuda") / sizes[-1] ** 0.5

    experts, hidden, width = _SHAPE.experts, _SHAPE.hidden, _SHAPE.width
    weights = draw(experts, hidden), draw(experts, 2 * width, hidden), draw(experts, hidden, width)
    plan = Options(
        parallel="ep",
        dispatcher=options.dispatcher,
        pipelining="always",
        chunk_tokens=options.tokens,
    )
    layer = Layer.from_tensors(*weights, top_k=_SHAPE.top_k, group=dist.group.WORLD, options=plan)
    tokens = draw(_RANKS, options.tokens, hidden)[rank] * hidden**0.5
    # The first forward connects NCCL, and the second starts the profiler.
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            dist.barrier()
            layer(tokens, group_tokens=options.tokens)
            torch.cuda.synchronize()
    if rank == 0:
        profile.export_chrome_trace(str(options.json))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m bench.overlap", description=__doc__)
    add = parser.add_argument
    add("--dispatcher", choices=["all-gather", "all-to-all"], default="all-gather")
    add("--tokens", type=int, default=4096, metavar="N", help="of each rank (default: 4096)")
    add("--json", type=Path, default="overlap.json", metavar="FILE", help="rank 0's trace")
    options = parser.parse_args()
    import torch.multiprocessing

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_trace, (options, folder), _RANKS)
    print(render(read_kernels(json.loads(options.json.read_text()))))


if __name__ == "__main__":
    main()
