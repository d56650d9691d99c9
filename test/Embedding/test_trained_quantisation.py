"""--quantize and compression on a trained model, whose weights and activations have outliers."""

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from sharded import write_input

pytestmark = pytest.mark.trained

TRAINED = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = [
    {"role": "user", "content": "Why is the sky blue? Answer in two sentences."},
    {"role": "assistant", "content": "Air scatters short wavelengths more than long ones."},
]
PLAIN = """The printing press came to Mainz around 1440.

def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

La capitale de la France est Paris. 12 * 34 = 408."""


@pytest.fixture(scope="module")
def prompts():
    """For each prompt, the input of each MoE layer."""
    tokenizer = AutoTokenizer.from_pretrained(TRAINED)
    model = AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
    seen = []
    for decoder in model.model.layers:
        decoder.block_sparse_moe.register_forward_pre_hook(
            lambda _, args: seen[-1].append(args[0][0].numpy())
        )
    for text in (tokenizer.apply_chat_template(CHAT, tokenize=False), PLAIN):
        seen.append([])
        with torch.no_grad():
            model(**tokenizer(text, return_tensors="pt"))
    return seen


@pytest.mark.parametrize("name", ["fp8", "int8", "w4a8", "w4a16"])
def test_every_layer_passes(moe_run, tmp_path, prompts, name):
    folder, checks = snapshot_download(TRAINED), []
    for layer, tokens in enumerate(zip(*prompts, strict=True)):
        options = ["--layer", layer, *write_input(tmp_path, np.concatenate(tokens))]
        report = moe_run.report(folder, *options, "--quantize", name, "--check")
        checks.append(report["runs"][0]["check"])
    assert len(checks) == 24
    for prefix in ("", "quantization_"):
        keys = [prefix + key for key in ("error", "median_token_error", "worst_token_error")]
        print(name, {key: f"{max(check[key] for check in checks):.3f}" for key in keys})
    for check in checks:
        assert max(check["error"], check["median_token_error"]) <= check["limit"]
        assert check["worst_token_error"] <= check["token_limit"]


def test_every_layer_compresses_and_keeps_its_bits(moe_run, tmp_path, prompts):
    folder, shares = snapshot_download(TRAINED), []
    for layer, tokens in enumerate(prompts[0]):
        args = [folder, "--layer", layer, *write_input(tmp_path, tokens[:4])]
        args += ["--target", "sm_90a", "--emulate", "--batch-invariant"]
        plain = [*args, "--compression", "never"]
        assert moe_run.output(*args).tobytes() == moe_run.output(*plain).tobytes()
        sizes = [moe_run.report(*own)["used_weight_bytes"] for own in (args, plain)]
        shares.append(sizes[0] / sizes[1])
    print(f"from {min(shares):.4f} to {max(shares):.4f}")
    assert len(shares) == 24
    assert max(shares) <= 0.79
