"""Any H, I, E, k and token count agrees with the built-in reference.

`--check` also starts from NaN in scratch and output, and compares the bits of two runs.
"""

import pytest

from harness import GRID, GRID_TOKENS, Shape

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
    Shape(64, 24, 60, 6),
    Shape(64, 16, 257, 10),
    Shape(32, 16, 1025, 16),
    Shape(64, 32, 40, 17),
    Shape(32, 16, 33, 33),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(run, tmp_path, shape):
    run.check(shape.write_config(tmp_path), [1, 5, 70, 300])


# With k = E every expert has exactly T rows, so these counts are the edges of its tiles.
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Shape(128, 64, 1, 1), "bf16"),
        (Shape(136, 72, 3, 3), "f16"),
        (Shape(72, 40, 3, 3), "f32"),
        (Shape(128, 64, 8, 2), "bf16"),
    ],
    ids=str,
)
def test_token_counts(run, backend, tmp_path, shape, dtype):
    large = [] if backend == "simulated" else [1025, 3001]
    # The small batch at the end runs over what the large one left behind.
    run.check(shape.write_config(tmp_path), [*AROUND_TILE_EDGES, *large, 3], dtype=dtype)


# The simulator would take minutes.
@pytest.mark.parametrize(
    "backend",
    ["cpu", "emulated", "emulated-plain", pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_more_rows_on_an_expert_than_16_bits_count(run, tmp_path):
    run.check(Shape(16, 8, 2, 2).write_config(tmp_path), [66000])


def test_many_groups_with_a_shared_expert(run, tmp_path):
    config = Shape(128, 32, 256, 8).write_config(
        tmp_path,
        model_type="deepseek_v3",
        n_routed_experts=256,
        n_shared_experts=1,
        n_group=8,
        topk_group=4,
        first_k_dense_replace=0,
    )
    run.check(config, [0, 1, 17, 600])


@pytest.mark.gpu
@pytest.mark.grid
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", GRID)
def test_grid(cuda, tmp_path, name):
    report = cuda.check(GRID[name].write_config(tmp_path), GRID_TOKENS)
    for cell in report["runs"]:
        units = [kernel["unit"] for kernel in cell["kernels"]]
        # The router's product alone would make one.
        assert units.count("wgmma") >= 2, cell


@pytest.mark.gpu
@pytest.mark.grid
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("shape", "tokens"),
    [(Shape(7168, 64, 16, 8), 40000), (Shape(4096, 2048, 160, 8), 256)],
    ids=["rows-over-2G-elements", "weights-over-4GiB"],
)
def test_offsets_beyond_32_bits(cuda, tmp_path, shape, tokens):
    cuda.check(shape.write_config(tmp_path), [tokens])
