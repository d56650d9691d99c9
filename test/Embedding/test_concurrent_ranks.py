"""Ranks that really run at once, which shows races that ranks in turn would hide."""

import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from bf16_weights import draw_gaussian, write_model
from harness import Shape
from programs import INPUTS, run
from test_c_programs import target  # noqa: F401

# ruff: noqa: F811

PLANS = {
    "local": ["--dispatcher=local", "--parallel=tp"],
    "low-latency": ["--dispatcher=low-latency", "--parallel=ep", "--token-layout=split"],
}
MOST_TOKENS = 4


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_bits_are_those_of_ranks_in_turn(request, target, emit, build_dir, tmp_path, ranks, plan):
    environment, for_device = target
    on_gpu = request.node.get_closest_marker("gpu")
    shape = Shape(256, 512, 16, 4) if on_gpu else Shape(16, 64, 8, 2)
    model = write_model(tmp_path / "model", draw_gaussian, shape)
    options = [model, *PLANS[plan], f"--ranks={ranks}", "--batch-invariant"]
    options += [f"--chunk-tokens={MOST_TOKENS}"]

    tokens, results = tmp_path / "tokens.safetensors", tmp_path / "results.safetensors"
    drawn = np.random.default_rng(1).normal(size=(64 if on_gpu else 8, shape.hidden))
    save_file({"hidden_states": drawn.astype(np.float32)}, tokens)
    in_turn = [build_dir / "bin/moe-run", *options, "--target=cuda"]
    run(*in_turn, "--input", tokens, "--output", results, env=environment)

    arguments = [emit(*options, *for_device), model, ranks, MOST_TOKENS, 100_000 if on_gpu else 6]
    # With fewer connections, one stream may have to wait for another.
    environment = environment | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    script = INPUTS / "concurrent_ranks.py"
    run(sys.executable, script, *arguments, tokens, results, env=environment)
