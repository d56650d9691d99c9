"""Families with ops or steps of their own, on each kind of back end and sharding.

test_every_family.py compares their reference with transformers. numpy stands in for the others.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import Shape, assert_close, sigmoid, softmax, top_mask
from sharded import case, plan

SHAPE = Shape(hidden=64, width=32, experts=6, top_k=3)
SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts_per_tok": 3}
KIMI = {
    "model_type": "kimi_linear",
    "first_k_dense_replace": 0,
    "num_shared_experts": 1,
    "routed_scaling_factor": 1.5,
    "hidden_act": "situ",
    "activation_situ_beta": 0.5,
    "activation_situ_linear_beta": 0.75,
    "routed_expert_hidden_size": 48,
    "latent_moe_use_norm": True,
}
CONFIGS = {
    "axk1": SIZES | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1},
    "cohere2_moe": SIZES | {"intermediate_size": 32, "num_shared_experts": 2},
    "dbrx": {"d_model": 64, "ffn_config": {"ffn_hidden_size": 32, "moe_top_k": 2}},
    "ernie4_5_vl_moe": SIZES | {"moe_intermediate_size": [32, 16], "moe_num_experts": 6},
    "inkling_text": SIZES | {"n_routed_experts": 7},
    "jetmoe": SIZES | {"intermediate_size": 32},
    "kimi_linear": SHAPE.config(**KIMI),
    "longcat_flash": SIZES
    | {"expert_ffn_hidden_size": 32, "n_routed_experts": 5, "zero_expert_num": 4},
    "zaya": SIZES | {"num_experts_per_tok": 1, "num_experts": 3, "router_hidden_size": 16},
}


@pytest.fixture
def write(tmp_path):
    def write_config(name):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(CONFIGS[name] | {"model_type": name, "num_hidden_layers": 2}))
        return path

    return write_config


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("backend", "dtype", "sharding"),
    [
        case("cpu", "f32", (2, 2, "all-to-all")),
        case("cpu", "f32", (2, 2, "local")),
        case("simulated", "bf16", (1, 1, "local")),
        ("cuda", "bf16", (1, 1, "local")),
        case("cuda", "bf16", (1, 2, "low-latency")),
    ],
)
def test_formula(run, write, name, dtype, sharding):
    run.check(write(name), [1, 20], "--layer", 1, *plan(*sharding), dtype=dtype)


@pytest.mark.parametrize("name", ["longcat_flash", "zaya"])
def test_choices_without_weights(cpu, write, tmp_path, name):
    """They are recorded and replayed, and neither counted nor taken for a slot."""
    config, record, loads = write(name), tmp_path / "ids.safetensors", tmp_path / "loads.json"
    tokens = np.random.default_rng(0).standard_normal((60, 64))
    recording = ("--record-routing", record, "--record-loads", loads)
    expected = cpu.apply(tokens, config, *recording)
    counts = np.bincount(load_file(record)["topk_ids"].ravel())
    experts = CONFIGS[name].get("n_routed_experts", 3)
    assert counts[experts:].sum() > 0
    assert cpu.report(config, "--input", tmp_path / "input.safetensors", *recording)["loads"][
        "experts"
    ] == list(counts[:experts])
    assert (cpu.apply(tokens, config, "--routing", record) == expected).all()
    placement = tmp_path / "placement.json"
    slots = [0, 0, *range(experts)][::-1]
    placement.write_text(json.dumps({"version": 1, "experts": experts, "slots": slots}))
    assert_close(cpu.apply(tokens, config, "--placement", placement), expected, 1e-2)


class Block:
    """Draws each tensor as it is first asked for."""

    def __init__(self):
        self.random, self.tensors = np.random.default_rng(0), {}

    def __call__(self, name, *shape):
        self.tensors[name] = self.random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
        return self.tensors[name].astype(float)

    def mlp(self, tokens, names, width, activate):
        gate, up = (tokens @ self(name, width, tokens.shape[1]).T for name in names[:2])
        return activate(gate, up) @ self(names[2], tokens.shape[1], width).T

    def save(self, folder, block, **config):
        SHAPE.write_config(folder, **config)
        named = {f"model.layers.0.{block}.{name}": own for name, own in self.tensors.items()}
        save_file(named, folder / "model.safetensors")
        return folder


def name_mlp(owner, projections=("gate_proj", "up_proj", "down_proj")):
    return [f"{owner}.{projection}.weight" for projection in projections]


TOKENS = np.random.default_rng(1).standard_normal((9, 64))


def test_kimi_k3(cpu, tmp_path):
    def situ(gate, up):
        return 0.5 * np.tanh(gate / 0.5) * sigmoid(gate) * 0.75 * np.tanh(up / 0.75)

    block = Block()
    scores = sigmoid(TOKENS @ block("gate.weight", 6, 64).T)
    weights = scores * top_mask(scores + block("gate.e_score_correction_bias", 6), 3)
    weights *= 1.5 / weights.sum(1, keepdims=True)
    latent = TOKENS @ block("routed_expert_down_proj.weight", 48, 64).T
    routed = sum(
        weights[:, [e]] * block.mlp(latent, name_mlp(f"experts.{e}", ("w1", "w3", "w2")), 32, situ)
        for e in range(6)
    )
    routed /= np.sqrt((routed**2).mean(1, keepdims=True) + 1e-5)
    routed *= block("routed_expert_norm.weight", 48)
    expected = routed @ block("routed_expert_up_proj.weight", 64, 48).T
    expected += block.mlp(TOKENS, name_mlp("shared_experts"), 32, situ)
    folder = block.save(tmp_path, "block_sparse_moe", **KIMI)
    assert_close(cpu.apply(TOKENS, folder, "--dtype", "f32"), expected, 1e-5)


@pytest.mark.parametrize("has_bias", [False, True])
def test_ling(cpu, tmp_path, has_bias):
    def swiglu(gate, up):
        return gate * sigmoid(gate) * up

    block = Block()
    config = {"model_type": "bailing_moe", "num_shared_experts": 2}
    logits = TOKENS @ block("gate.weight", 6, 64).T
    scores = ranking = softmax(logits)
    if has_bias:
        config |= {"score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        config |= {"n_group": 3, "topk_group": 2, "moe_shared_expert_intermediate_size": 8}
        scores = sigmoid(logits)
        ranking = scores + block("gate.expert_bias", 6)
        ranking[~top_mask(ranking.reshape(-1, 3, 2).sum(2), 2).repeat(2, 1)] = -np.inf
    weights = scores * top_mask(ranking, 3)
    weights /= weights.sum(1, keepdims=True)
    expected = block.mlp(TOKENS, name_mlp("shared_experts"), 16 if has_bias else 64, swiglu)
    for e in range(6):
        expected += weights[:, [e]] * block.mlp(TOKENS, name_mlp(f"experts.{e}"), 32, swiglu)
    folder = block.save(tmp_path, "mlp", **config)
    assert_close(cpu.apply(TOKENS, folder, "--dtype", "f32"), expected, 1e-5)
