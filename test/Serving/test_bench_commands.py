"""`python3 -m bench serve` and `weights`, whole but on a CPU and on tiny models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vllm_on_cpu
from bench import serve_weights

SERVE = ["--sequences", "1,4", "--steps", "16", "--prefill", "2,48"]
ENGINE = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 24}


@pytest.fixture
def bench(make_environment, tmp_path):
    """Returns the finished process, and the results that it wrote."""
    environment = make_environment("vllm-0.26", vllm_on_cpu.ENTRY_POINTS) | vllm_on_cpu.ENVIRONMENT
    environment["TORCHDYNAMO_DISABLE"] = "1"
    path = tmp_path / "results.json"

    def run(*arguments, **variables):
        process = subprocess.run(
            [sys.executable, "-m", "bench", *arguments, "--json", path],
            cwd=Path(__file__).parents[2],
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert path.exists(), process.stderr
        return process, json.loads(path.read_text())

    return run


def test_serve_times_vllm_with_us_and_without(bench):
    contenders = ["--contenders", "ours,vllm-h200", "--engine", json.dumps(ENGINE)]
    process, results = bench("serve", "tiny", *SERVE, *contenders)
    assert process.returncode == 0, process.stdout
    ours, stock = results["contenders"].values()
    assert "reason" not in stock, stock["reason"]
    assert all(rate > 0 for one in (ours, stock) for rate in [*one["decode"], one["prefill"]])
    assert (
        f"| Ours over vLLM's best | {ours['decode'][0] / stock['decode'][0]:.2f}" in process.stdout
    )


def test_serve_refuses_to_time_vllm_in_our_name(bench):
    contenders = ["--contenders", "ours", "--engine", json.dumps(ENGINE)]
    process, _ = bench("serve", "tiny", *SERVE, *contenders, VLLM_PLUGINS="cpu_for_tests")
    assert process.returncode == 1
    assert "- ours: moe_mlir ran 0 of 2 MoE layers" in process.stdout


def test_spread_tells_tokens_that_are_routed_alike():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"gate": torch.nn.Linear(256, 64)})
    steps = torch.randn(32, 16, 256)
    assert serve_weights.find_spread(model, list(steps), 4) == pytest.approx(1, abs=0.03)
    assert serve_weights.find_spread(model, list(steps + 10 * steps[0, 0]), 4) < 0.2


@pytest.mark.parametrize("options", [[], ["--transposed"]], ids=["plain", "transposed"])
def test_weights_times_both_storages(bench, options):
    cells = ["--suite", "cpu", "--shape", "512,256,16,2", "--tokens", "1,16", "--layers", "4"]
    process, results = bench("weights", *cells, *options)
    assert process.returncode == 0, process.stderr
    assert results["transposed"] == bool(options)
    first, second = (cell["in_place_us"] / cell["packed_us"] for cell in results["cells"])
    assert f"| Geometric mean |  |  |  | {(first * second) ** 0.5:.3f} |" in process.stdout
    assert results["packing"]["layer_bytes"] == 16 * 3 * 512 * 256 * 2
    assert "Packing 4 layers of 512,256,16,2 took" in process.stdout
