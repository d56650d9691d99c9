"""Loads a module's weights from the Hub. Arguments: the rank, the size, a folder and a module."""

import os
import sys

rank, size, folder, module = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
# As on hosts that share no disk.
os.environ["HF_HOME"] = f"{folder}/home-{rank}"

import torch.distributed as dist  # noqa: E402

from harness import FIXTURES, LIMITS, Case, assert_close  # noqa: E402
from moe_mlir import Layer  # noqa: E402

CASE = Case(FIXTURES / "deepseek_v3")
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
layer = Layer.from_module(module, "example/moe", group=dist.group.WORLD)
assert_close(layer(CASE.input), CASE.expected, LIMITS["f32"])
dist.barrier()
dist.destroy_process_group()
print("done")
