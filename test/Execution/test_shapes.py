"""Any H, I, E, k and token count agrees with the built-in reference.

`--check` also starts from NaN in scratch and output, and compares the bits of two runs.
"""

import os
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import BACKENDS, GRID, GRID_TOKENS, Shape

AROUND_TILE_EDGES = [0, 1, 2] + [n + d for n in (8, 16, 32, 64, 128, 256) for d in (-1, 0, 1)]

SHAPES = [
    Shape(1, 1, 2, 1),
    Shape(131, 67, 5, 2),
    # Aligned for vector loads, but with partial tiles in both projections.
    Shape(360, 360, 4, 2),
    Shape(320, 192, 3, 1),
    # A long sum with few columns, where the sum is split, and the reverse.
    Shape(2056, 8, 4, 2),
    Shape(8, 2056, 4, 2),
]
MANY_CHOICES = [
    Shape(64, 24, 60, 6),
    Shape(64, 16, 257, 10),
    Shape(32, 16, 1025, 16),
    Shape(64, 32, 40, 17),
    Shape(32, 16, 33, 33),
]


every_backend = pytest.mark.parametrize("backend", BACKENDS)


def share_out(backend, counts, most_simulated=None):
    """The simulator is slow, so it runs a target's small batches, and the emulator the others.

    For Hopper both run all of them, unless the test sets `most_simulated`.
    """
    most = 40 if backend.endswith("plain") else most_simulated
    if most is None or not backend.startswith(("simulated", "emulated")):
        return counts
    return [count for count in counts if (count <= most) == backend.startswith("simulated")]


@every_backend
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(run, backend, tmp_path, shape):
    # An odd shape gets plain GEMMs on Hopper too.
    counts = share_out(backend, [1, 5, 70, 300], 70 if shape.hidden % 8 else None)
    run.check(shape.write_config(tmp_path), counts)


@pytest.mark.parametrize("shape", MANY_CHOICES, ids=str)
def test_many_experts_or_choices(run, backend, tmp_path, shape):
    """Both GPU targets route and sort alike, so one emulator is enough."""
    run.check(shape.write_config(tmp_path), share_out(backend, [1, 5, 70, 300], 70))


# With k = E every expert has exactly T rows, so these counts are the edges of its tiles.
EDGE_CASES = [(Shape(136, 72, 3, 3), "f16"), (Shape(128, 64, 8, 2), "bf16")]
# sm_75 can do without these: the first case above has its edges, and f32 is plain on Hopper too.
MORE_EDGE_CASES = [(Shape(128, 64, 1, 1), "bf16"), (Shape(72, 40, 3, 3), "f32")]


@pytest.mark.parametrize(
    ("backend", "shape", "dtype"),
    [
        (backend, *values)
        for backend in BACKENDS
        for values in EDGE_CASES + ([] if backend.endswith("plain") else MORE_EDGE_CASES)
    ],
    ids=str,
)
def test_token_counts(run, backend, tmp_path, shape, dtype):
    counts = share_out(backend, [*AROUND_TILE_EDGES, 1025, 3001], max(AROUND_TILE_EDGES))
    # The small batch at the end runs over what the large one left behind.
    run.check(shape.write_config(tmp_path), [*counts, 3], dtype=dtype)


# The simulator would take minutes.
unsimulated = pytest.mark.parametrize(
    "backend", ["cpu", "emulated", "emulated-plain", "cuda", "cuda-plain"]
)


@unsimulated
def test_more_rows_on_an_expert_than_16_bits_count(run, tmp_path):
    run.check(Shape(16, 8, 2, 2).write_config(tmp_path), [66000], "--chunk-tokens", 66000)


@unsimulated
def test_either_side_of_every_variant_and_of_a_chunk(moe_run, run, tmp_path):
    config = Shape(64, 32, 8, 2).write_config(tmp_path)
    target = [option for option in run.options if option != "--emulate"]
    kernels = moe_run(config, *target, "--emit", "tile").stdout
    limits = sorted({int(limit) for limit in re.findall(r"moe.max_tokens = (\d+)", kernels)})
    assert limits[-1] == 8192
    run.check(config, sorted({limit + step for limit in limits for step in (-1, 0, 1)}))


@pytest.mark.parametrize("backend", ["cpu", "emulated", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("experts", "top_k"), [(3, 1), (60, 6), (257, 10), (384, 17), (896, 16), (1025, 6)]
)
def test_last_expert(run, tmp_path, experts, top_k):
    config, path = Shape(32, 16, experts, top_k).write_config(tmp_path), tmp_path / "o.safetensors"
    tokens = 16 * experts // top_k
    report = run.check(config, [tokens], "--outputs", "topk_ids", "--output", path)
    choosers = (load_file(path)["topk_ids"] == experts - 1).sum()
    assert choosers > 0
    assert report["runs"][0]["check"]["tokens"] > tokens - choosers


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_published_sizes_off_the_tile(run, tmp_path):
    run.check(Shape(2880, 192, 2, 1).write_config(tmp_path), [1, 70])


@every_backend
def test_many_groups_with_a_shared_expert(run, backend, tmp_path):
    config = Shape(128, 32, 256, 8).write_config(
        tmp_path,
        model_type="deepseek_v3",
        n_routed_experts=256,
        n_shared_experts=1,
        n_group=8,
        topk_group=4,
        first_k_dense_replace=0,
    )
    run.check(config, share_out(backend, [0, 1, 17, 600]))


@pytest.mark.gpu
@pytest.mark.grid
@pytest.mark.parametrize("name", GRID)
def test_grid(cuda, tmp_path, name):
    report = cuda.check(GRID[name].write_config(tmp_path), GRID_TOKENS)
    for cell in report["runs"]:
        units = [kernel["unit"] for kernel in cell["kernels"]]
        # The router's product alone would make one.
        assert units.count("wgmma") + units.count("mma") >= 2, cell


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.grid])])
def large(request):
    """moe-run on a device that has 8 GiB to spare, while another test takes as much."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if request.param == "cpu" and memory < 20 << 30:
        pytest.skip("needs 20 GiB of memory")
    return request.getfixturevalue(request.param)


def test_buffer_of_over_2_to_the_31_elements(large, tmp_path):
    """In one chunk, so that all rows are in one buffer.

    The last expert's rows lie beyond 2^31 elements, and every token has one of them. The check's
    sample includes the last token.
    """
    config = Shape(7168, 16, 16, 16).write_config(tmp_path)
    report = large.check(config, [20000], "--chunk-tokens", 20000, "--check-tokens", 500)
    assert report["workspace_bytes"] > 2 * 2**31


def test_last_expert_of_over_4_gib(large, tmp_path):
    shape, path = Shape(2048, 1024, 520, 2), tmp_path / "input.safetensors"
    tokens = np.random.default_rng(0).standard_normal((3, shape.hidden), np.float32)
    ids = np.array([[519, 0], [511, 512], [256, 519]], np.int32)
    save_file({"hidden_states": tokens, "topk_ids": ids}, path)
    report = large.check(shape.write_config(tmp_path), [3], "--input", path, "--routing", path)
    # Gate and up share a buffer.
    assert report["weight_bytes"] * 2 / 3 > 4 << 30
