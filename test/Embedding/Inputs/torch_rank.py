"""One rank of a torch.distributed job. Arguments: rank, ranks, a folder to meet in, a device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness import FIXTURES, LIMITS, Case, assert_close
from moe_mlir import Layer, MoeError, Options
from moe_mlir._tools import locate

RESIDUAL = """
!t = tensor<?x8xf32>
!ids = tensor<?x2xi32>
!rows = !moe.rows<3, 8xf32>
moe.weight @w : tensor<3x8x8xf32>
func.func @layer(%x: !t, %ids: !ids {moe.name = "topk_ids"}) -> !t {
  %rows, %plan = moe.dispatch %x by %ids : !t, !ids -> !rows
  %d = moe.expert_gemm %rows, @w, %plan : !rows -> !rows
  %sum = moe.map (%a = %d, %b = %rows) : !rows, !rows -> !rows {
    %c = arith.addf %a, %b : f32
    moe.yield %c
  }
  %y = moe.combine %sum, %plan : !rows -> !t
  return %y : !t
}"""

rank, size, folder, device = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
alone = dict(os.environ)
# As under torchrun, from which the compiler must not conclude that it is a rank itself.
os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
case = Case(FIXTURES / "deepseek_v3")
tokens = torch.from_numpy(case.input).to(device, torch.bfloat16)


def load(**options):
    return Layer.from_checkpoint(
        case.model,
        case.layer,
        device=device,
        group=dist.group.WORLD,
        options=Options(chunk_tokens=16, **options),
    )


def check(layer, own, **keywords):
    output = layer(tokens[own], **keywords).float().cpu().numpy()
    assert output.shape == case.expected[own].shape
    if len(output):
        assert_close(output, case.expected[own], LIMITS["bf16"])


replicated = load(parallel="tp", dispatcher="local")
check(replicated, slice(None))

for dispatcher, pipelining in [
    ("all-to-all", "auto"),
    ("all-to-all", "always"),
    ("low-latency", "auto"),
]:
    split = load(parallel="ep", dispatcher=dispatcher, pipelining=pipelining)
    check(split, slice(0, 40) if rank == 0 else slice(40, None))
    check(split, slice(0, 0) if rank == 0 else slice(0, 9), group_tokens=9)

gate_up, down = torch.ones(2, 32, 8), torch.ones(2, 8, 16)
down[1, -1, -1] += rank
where = {"device": device, "group": dist.group.WORLD}
with pytest.raises(MoeError, match=r"rank 1: .* tensor 'down' has other values"):
    Layer.from_experts(gate_up, down, top_k=1, **where, options=Options(chunk_tokens=1))

# Two ranks have 4 slots for 3 experts. The residual would show a row in the slot that pads them.
ids = torch.tensor([[0, 3], [3, 2], [3, 3], [1, 2]], device=device)
for dispatcher in ["local", "all-to-all", "low-latency"]:
    source, module = Path(folder, f"{rank}.mlir"), Path(folder, f"{rank}.moe")
    source.write_text(RESIDUAL)
    flags = ["--ranks=2", "--parallel=ep", f"--dispatcher={dispatcher}", "--max-tokens=4"]
    flags += [f"--target={device}", "--emit=module", f"-o={module}"]
    subprocess.run([locate("moe-run"), source, *flags], env=alone, check=True)
    layer = Layer.from_module(module, {"w": torch.eye(8).repeat(3, 1, 1)}, **where)
    output = layer(torch.ones(4, 8, device=device), ids)
    assert output.tolist() == [[value] * 8 for value in (2, 2, 0, 4)]

if device == "cpu":
    assert split.weight_bytes < 0.6 * Layer.from_checkpoint(case.model, case.layer).weight_bytes
    with pytest.raises(MoeError, match="rank 1 has another module than rank 0"):
        load(parallel="ep" if rank else "tp", dispatcher="all-gather")
    # Each rank has made its own of these before.
    with pytest.raises(MoeError, match="rank 1 has another module than rank 0"):
        load(parallel="ep", dispatcher="low-latency" if rank else "all-to-all")
    # Both have the same kernels and buffers.
    gate_up, down = torch.zeros(2, 16, 8), torch.zeros(2, 8, 8)
    with pytest.raises(MoeError, match="rank 1 has another module than rank 0"):
        Layer.from_experts(
            gate_up,
            down,
            top_k=1,
            activation="relu" if rank else "silu",
            group=dist.group.WORLD,
            options=Options(chunk_tokens=1),
        )
    if (child := os.fork()) == 0:
        with pytest.raises(MoeError, match="child of a fork cannot use"):
            replicated(tokens)
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
dist.barrier()
dist.destroy_process_group()
print("done")
