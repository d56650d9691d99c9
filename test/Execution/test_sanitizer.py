"""compute-sanitizer finds nothing in any family of kernels."""

import fcntl
import subprocess
from subprocess import PIPE, STDOUT

import pytest

from harness import DEADLINE_SECONDS, FIXTURE_NAMES, FIXTURES, Case, Shape
from mma_schedules import MMA_SCHEDULES
from quantised import SCHEMES
from sharded import DISPATCHERS, EXCHANGES, plan

pytestmark = pytest.mark.gpu

both_tools = pytest.mark.parametrize("tool", ["memcheck", "synccheck"])

# Between them these have every router, every epilogue, and each place for a shared expert.
FAMILIES = [
    "deepseek_v3",
    "deepseek_v4-hash",
    "gemma4",
    "gpt_oss",
    "llama4",
    "phimoe",
    "qwen2_moe",
]
# Gathers and boxes, split-K, ping-pong, clusters, and both tile schedulers.
SCHEDULES = [
    "tile_rows=8 stages=4 evict_first=1 dynamic_scheduler=1 prefetch=1",
    "tile_rows=32 tile_columns=64 ping_pong=1 k_splits=3 tile_k=64 stages=2 dynamic_scheduler=1",
    "tile_rows=192 row_step=64 tile_columns=128 ping_pong=1 tile_k=64 dynamic_scheduler=0",
    (
        "tile_rows=256 row_step=32 tile_columns=256 cluster_size=2 tile_k=64 "
        "evict_first=1 dynamic_scheduler=0"
    ),
]
# Neither width is a whole number of tiles.
SHAPE = Shape(584, 328, 8, 2)
OVERFLOW = "overflow of tracked cuda::barrier"
MOST_BARRIERS = 65536
# synccheck's tables take memory for every launch in flight.
IN_TURN = ["--force-synchronization-limit", "1"]


@pytest.fixture
def sanitize(cuda, cuda_tool, tool, private_cache):
    def start(run, args, options):
        launcher = [cuda_tool("compute-sanitizer"), "--tool", tool, "--error-exitcode", "9"]
        command = [*launcher, *options, *run.command(*args)]
        return subprocess.run(
            command, stdout=PIPE, stderr=STDOUT, text=True, timeout=DEADLINE_SECONDS
        )

    def check_barriers(run, args, barriers, options):
        """The room that synccheck needs for barriers varies from run to run. With too little, it
        says so and its verdict is void, so it starts again with twice as much. Its tables can
        fill most of an H100, so its runs take turns."""
        with open(private_cache.with_name("synccheck.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            while True:
                result = start(run, args, ["--num-cuda-barriers", str(barriers), *options])
                if OVERFLOW not in result.stdout or barriers >= MOST_BARRIERS:
                    return result
                barriers *= 2

    def sanitize(*args, barriers=2048, options=(), run=cuda):
        is_synccheck = tool == "synccheck"
        result = (
            check_barriers(run, args, barriers, options)
            if is_synccheck
            else start(run, args, options)
        )
        assert result.returncode == 0, result.stdout
        assert OVERFLOW not in result.stdout
        assert "ERROR SUMMARY: 0 errors" in result.stdout
        run.assert_target(result.stdout)

    return sanitize


def list_fixtures():
    for name in FIXTURE_NAMES:
        yield "memcheck", name, "bf16"
        if name.split("-")[0] in ("mixtral", "qwen3_moe", "deepseek_v3"):
            yield "memcheck", name, "f32"
    for name in FAMILIES:
        yield "synccheck", name, "bf16"


@pytest.mark.parametrize(("tool", "name", "dtype"), list(list_fixtures()))
def test_fixture(sanitize, name, dtype):
    sanitize(*Case(FIXTURES / name).args, "--dtype", dtype, "--check")


@both_tools
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_chosen_schedules(sanitize, tmp_path, dtype):
    """From kernels that repeat the routing, to a sort of several blocks."""
    sanitize(SHAPE.write_config(tmp_path), "--dtype", dtype, "--tokens", "1,41,2100", "--check")


@both_tools
@pytest.mark.hopper
@pytest.mark.parametrize("compression", ["always", "never"])
def test_forced_schedules(sanitize, tmp_path, compression):
    options = [f"--compression={compression}", *(f"--schedule={fields}" for fields in SCHEDULES)]
    sanitize(SHAPE.write_config(tmp_path), "--tokens", "1,420", "--check", *options)


@both_tools
@pytest.mark.parametrize("backend", ["cuda-mma"])
@pytest.mark.parametrize("compression", ["always", "never"])
def test_forced_schedules_of_mma_sync(sanitize, run, tmp_path, compression):
    options = [
        f"--compression={compression}",
        *(f"--schedule={fields}" for fields in MMA_SCHEDULES),
    ]
    sanitize(SHAPE.write_config(tmp_path), "--tokens", "1,420", "--check", *options, run=run)


@both_tools
@pytest.mark.parametrize("name", ["fp8-block", "int8", "w4a8-zeros", "awq"])
def test_quantised(sanitize, tmp_path, tool, name):
    config = Shape(592, 336, 8, 2).write_config(tmp_path, quantization_config=SCHEMES[name])
    in_turn = IN_TURN if tool == "synccheck" else []
    sanitize(config, "--tokens", "1,41,2100", "--check", barriers=16384, options=in_turn)


@both_tools
def test_discards(sanitize, tmp_path):
    sanitize(Shape(320, 576, 4, 4).write_config(tmp_path), "--tokens", 420, "--check")


@both_tools
def test_placement(sanitize, tmp_path):
    path = tmp_path / "placement.json"
    path.write_text('{"version": 1, "experts": 6, "slots": [0, 1, 2, 5, -1, 3, 4, 5]}')
    options = ["--placement", path, "--record-loads", tmp_path / "loads.json", "--check"]
    sanitize(*Case(FIXTURES / "gpt_oss").args, *options)


@both_tools
@pytest.mark.parametrize("dispatcher", DISPATCHERS)
def test_one_rank(sanitize, tmp_path, tool, dispatcher):
    """Only a benchmark runs a rank alone, and it has many launches in flight."""
    in_turn = IN_TURN if tool == "synccheck" else []
    options = [*plan(2, 2, dispatcher), "--tokens", 37, "--solo", "--bench", "--quick"]
    sanitize(Shape(72, 64, 8, 2).write_config(tmp_path), *options, options=in_turn)


@both_tools
@pytest.mark.ranks
@pytest.mark.parametrize("dispatcher", EXCHANGES)
def test_all_ranks(sanitize, tmp_path, dispatcher):
    """Only real ranks signal and wait. NCCL connects them, and is not ours to check."""
    ours = ["--kernel-name", "kns=kernel_", "--report-api-errors", "no"]
    options = [*plan(1, 2, dispatcher), "--tokens", 37, "--check"]
    sanitize(Shape(72, 64, 8, 2).write_config(tmp_path), *options, options=ours)
