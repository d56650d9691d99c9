"""Programs that use the C library in processes of their own, most of them on a GPU."""

import os
import sysconfig

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import FIXTURES, LIMITS, ROOT, Case, Shape, assert_close
from programs import INPUTS, run, run_ranks
from sharded import Checkpoint

GPUS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]
on_cpu_too = pytest.mark.parametrize("target", ["cpu", *GPUS], indirect=True)


@pytest.fixture(params=GPUS)
def target(request, build_dir, tmp_path):
    """The environment of a program, and the options that compile for its device."""
    if request.param == "cpu":
        return dict(os.environ), ["--target=cpu"]
    if request.param == "cuda":
        # The system may have no NCCL but torch's.
        folders = [
            os.environ.get("LD_LIBRARY_PATH"),
            sysconfig.get_path("platlib") + "/nvidia/nccl/lib",
        ]
        environment = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
        return environment, ["--target=sm_90a"]
    # A communicator that is never destroyed leaves a temporary folder.
    variables = {"LD_LIBRARY_PATH": str(build_dir / "simulator"), "TMPDIR": str(tmp_path)}
    return os.environ | variables, ["--target=sm_90a", "--multiprocessors=3"]


@pytest.mark.quick
def test_stored_gpu_module_runs_on_the_callers_stream(target, tmp_path):
    """Never write this file again: it stands for those that users keep."""
    module = INPUTS / "version-1-sm_90a.moe"
    run_ranks("gpu_rank.py", 1, tmp_path, module, "deepseek_v3", "none", env=target[0])


def test_graphs_and_streams(request, target, emit, tmp_path):
    """The work queue has counters, which each graph must reset."""
    environment, options = target
    module = emit(
        FIXTURES / "deepseek_v3/model", *options, "--tokens=64", "--schedule=dynamic_scheduler=1"
    )
    replays = 1000 if request.node.get_closest_marker("gpu") else 4
    run_ranks("graphs.py", 1, tmp_path, module, replays, env=environment)


def test_forwards_that_come_again_run_as_graphs(request, target, emit, tmp_path):
    """deepseek_v3 has kernels in clusters, but takes long to simulate."""
    environment, options = target
    fixture = "deepseek_v3" if request.node.get_closest_marker("gpu") else "qwen3_moe"
    module = emit(FIXTURES / fixture / "model", *options, "--tokens=1,32")
    run_ranks("repeats.py", 1, tmp_path, module, fixture, env=environment)


@on_cpu_too
def test_creating_and_destroying_leaks_nothing(target, emit, tmp_path):
    environment, options = target
    module = emit(FIXTURES / "qwen3_moe-f32/model", *options, "--tokens=1")
    # A thread's own arena would be mapped whenever it first gets work.
    run_ranks("leaks.py", 1, tmp_path, module, env=environment | {"MALLOC_ARENA_MAX": "1"})


@pytest.fixture
def run_two_ranks(target, emit, tmp_path):
    def run_two_ranks(link, options, *checks):
        options = [*target[1], "--ranks=2", *options.split()]
        module = emit(FIXTURES / "qwen3_next/model", *options)
        run_ranks("gpu_rank.py", 2, tmp_path, module, "qwen3_next", link, *checks, env=target[0])

    return run_two_ranks


@pytest.mark.parametrize(
    ("link", "dispatcher", "checks"),
    [
        ("nccl", "local", ""),
        ("nccl", "local --no-peer-memory", ""),
        ("nccl", "low-latency", "alternating_graphs"),
        ("all_gather", "all-to-all", ""),
        ("all_gather", "all-gather", "exit_with_a_live_graph"),
    ],
)
def test_ranks_on_gpus(run_two_ranks, link, dispatcher, checks):
    run_two_ranks(link, f"--tokens=4,64 --dispatcher={dispatcher}", *checks.split())


@pytest.mark.parametrize(
    ("options", "check"),
    [
        ("--tokens=64 --dispatcher=all-to-all", "refused_capture"),
        # Low-latency to 256 tokens on a rank, and then all-to-all.
        ("--tokens=64,1024 --parallel=ep --token-layout=split --batch-invariant", "refused_count"),
    ],
    ids=["module", "count"],
)
def test_forward_that_cannot_be_captured_is_refused(run_two_ranks, options, check):
    run_two_ranks("all_gather", options, check)


@pytest.fixture
def check_buffers(target, emit, tmp_path):
    def check_buffers(check, model, options, tokens, expected, limit="bf16", **routing):
        module = emit(model.folder, *target[1], *options)
        tensors = {"hidden_states": tokens.astype("bfloat16"), "expected": expected} | routing
        save_file(tensors | {"limit": np.array(LIMITS[limit])}, tmp_path / "case.safetensors")
        run_ranks("buffers.py", 1, tmp_path, module, model.folder, check, env=target[0])

    return check_buffers


@pytest.fixture
def model(tmp_path):
    """It has a shared expert, which reads the input beside the routed ones."""
    return Checkpoint(tmp_path / "model", Shape(72, 40, 5, 2))


@on_cpu_too
@pytest.mark.parametrize(
    ("shape", "counts", "conversion", "limit"),
    [
        (Shape(37, 19, 5, 3), "1,32", None, "bf16"),
        # Wide tiles, which few rows fill.
        (Shape(72, 40, 3, 2), "2048", None, "bf16"),
        (Shape(160, 48, 3, 2), "1,32", "fp8", "e4m3"),
        (Shape(160, 48, 3, 2), "32", "w4a16", "bf16"),
    ],
    ids=str,
)
def test_forward_keeps_to_its_buffers(
    check_buffers, moe_run, tmp_path, shape, counts, conversion, limit
):
    model = Checkpoint(tmp_path / "model", shape)
    tokens, options = model.tokens(43), ["--quantize", conversion] if conversion else []
    expected = moe_run.reference().apply(tokens, model.folder, *options)
    check_buffers("bounds", model, [*options, "--tokens", counts], tokens, expected, limit)


@on_cpu_too
def test_ids_out_of_range_add_nothing(check_buffers, model):
    """Not even with a weight of NaN. 257 and 65537 would be expert 1 in fewer bits."""
    tokens, bad = model.tokens(43), [-1, -2, 5, 6, 8, 257, 65537, 2**31 - 1, -(2**31)]
    ids = model.random.integers(0, 5, (43, 2), np.int32)
    ids[:9, 0], ids[9:18, 1], ids[18:27], ids[-1, 1] = bad, bad, np.c_[bad, bad], 5
    weights = model.random.uniform(0.5, 1, ids.shape).astype(np.float32)
    expected = model.combine(tokens, np.einsum("tk,tke->te", weights, ids[..., None] == range(5)))
    routing = {"topk_ids": ids, "topk_weights": np.where(np.isin(ids, bad), np.nan, weights)}
    check_buffers("bounds", model, ["--experts-only", "--tokens=1,32"], tokens, expected, **routing)


@on_cpu_too
def test_empty_and_refused_forwards_write_nothing(check_buffers, model):
    tokens = model.tokens(3)
    check_buffers("refusals", model, ["--tokens=4"], tokens, model.expected(tokens))


@on_cpu_too
def test_failed_load_writes_nothing(check_buffers, model):
    tokens = model.tokens(3)
    check_buffers("failed_load", model, ["--tokens=4"], tokens, model.expected(tokens))


@pytest.mark.gpu
def test_example_program_on_a_gpu(build_dir, tmp_path):
    toolkit, library = "/usr/local/cuda", build_dir / "lib"
    run(
        *["cc", "-DWITH_CUDA", ROOT / "examples/c/forward.c", "-o", tmp_path / "forward"],
        *[f"-I{ROOT}/include", f"-I{toolkit}/include", library / "libmoe_runtime.so.1"],
        *[f"-L{toolkit}/lib64", "-lcudart", f"-Wl,-rpath,{library}:{toolkit}/lib64"],
    )
    case, module = Case(FIXTURES / "deepseek_v3"), INPUTS / "version-1-sm_90a.moe"
    tokens = case.input.astype("bfloat16").tobytes()
    output = run(tmp_path / "forward", module, case.model, case.layer, 43, input=tokens)
    actual = np.frombuffer(output, "bfloat16").reshape(43, -1).astype(np.float32)
    assert_close(actual, case.expected, LIMITS["bf16"])
