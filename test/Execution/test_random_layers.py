"""Layers, shardings and batches that are drawn from a seed agree with the reference."""

import json
import random

from harness import FIXTURE_NAMES, FIXTURES, MMA_TARGETS
from quantised import CONVERSIONS
from sharded import DISPATCHERS, case, plan

WIDTH_KEYS = ["hidden_size", "intermediate_size", "moe_intermediate_size", "moe_latent_size"]
SHARED_KEYS = ["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"]
EXPERTS_KEYS = ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]


def pytest_generate_tests(metafunc):
    backends = ["cpu", "emulated", "emulated-plain", "simulated", "simulated-plain"]
    cases = []
    for seed in range(metafunc.config.getoption("--random-layers")):
        name = backends[seed % len(backends)]
        on_gpu = ["cuda", "cuda-plain"] if name == "simulated-plain" else ["cuda"]
        other = f"simulated-{MMA_TARGETS[seed // len(backends) % len(MMA_TARGETS)]}"
        also = [other] if name.startswith("emulated") else []
        cases += [case(backend, seed) for backend in (name, *also, *on_gpu)]
    metafunc.parametrize(("backend", "seed"), cases)


def draw_config(draw, folder):
    """A fixture's model with other sizes, most of which tensor cores can take."""
    config = json.loads((folder / "model/config.json").read_text())
    text = config.get("text_config") or config

    def change(keys, make):
        text.update({key: make(text[key]) for key in keys if isinstance(text.get(key), int)})

    unit = draw.choice([1, 8, 16, 16])
    hidden, width = (unit * draw.randint(16 // unit, 200 // unit) for _ in range(2))
    shared = draw.choice([width, 2 * width, width + unit])
    factor = draw.choice([1, 1, 2, 5])
    change(WIDTH_KEYS, lambda _: width)
    change(["hidden_size"], lambda _: hidden)
    change(SHARED_KEYS, lambda _: shared)
    change(EXPERTS_KEYS, lambda count: count * factor)
    return config


def test_random_layer(run, backend, tmp_path, seed):
    draw = random.Random(seed)
    folder = FIXTURES / draw.choice(FIXTURE_NAMES)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(draw_config(draw, folder)))
    options = ["--layer", json.loads((folder / "case.json").read_text())["layer"], "--seed", seed]
    if draw.random() < 0.6:
        tp, ep = draw.choice([(2, 1), (3, 1), (1, 2), (1, 3), (2, 2)])
        options += plan(tp, ep, draw.choice(DISPATCHERS))
    if draw.random() < 0.3:
        options += ["--chunk-tokens", draw.randint(3, 40)]
    counts = [draw.randint(0, 3), draw.randint(20, 90)]
    if backend == "simulated-plain":
        # It interprets each multiplication of a GEMM as an instruction.
        counts[1] //= 4
    dtype = draw.choice(["bf16", "bf16", "f16", "f32"])
    limit = None
    if draw.random() < 0.4:
        name = draw.choice(list(CONVERSIONS))
        options += ["--quantize", name]
        limit = None if dtype == "f32" else CONVERSIONS[name]
        # One token of a few values could by chance lose more than the limit.
        counts[0] *= 8
    options += ["--compression", draw.choice(["always", "never"])]
    run.check(path, counts, *options, dtype=dtype, limit=limit)
