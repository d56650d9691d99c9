"""Loading a layer holds its weights once, and no other layer's."""

import json
import math
import struct
import subprocess
import sys

import numpy as np
import pytest

from harness import DEADLINE_SECONDS, DTYPES, Shape

SHAPE = Shape(2048, 768, 64, 8)

# A child's peak starts from its parent's, so the parent has to be a small, fresh process.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.fixture
def checkpoint(tmp_path):
    """Two layers of 600 MB in one file. Layer 0 is a hole, which costs memory only if read."""
    header, end = {}, 0
    for name, shape in (SHAPE.tensor_shapes(0) | SHAPE.tensor_shapes(1)).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    values = np.random.default_rng(0).normal(0, 0.02, SHAPE.hidden * SHAPE.width)
    values = values.astype(DTYPES["bf16"])

    SHAPE.write_config(tmp_path, num_hidden_layers=2)
    path = tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(end // 2, 1)
        for shape in SHAPE.tensor_shapes(1).values():
            file.write(values[: math.prod(shape)].tobytes())
    yield tmp_path
    path.unlink()


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_peak_host_memory(run, checkpoint):
    command = run.command(checkpoint, "--layer", 1, "--tokens", 64, "--json")
    printed = subprocess.check_output(
        [sys.executable, "-c", MEASURE, *command], text=True, timeout=DEADLINE_SECONDS
    )
    report, peak = printed.rstrip().rsplit("\n", 1)
    report = json.loads(report)
    weights = sum(2 * math.prod(shape) for shape in SHAPE.tensor_shapes().values())
    assert report["weight_bytes"] == pytest.approx(weights, rel=0.05)
    assert int(peak) < 1.3 * weights + report["workspace_bytes"] + 300e6
