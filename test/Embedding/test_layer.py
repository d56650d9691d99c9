"""Making layers from Python, and calling them on numpy arrays."""

import copy
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import moe_mlir
from harness import FIXTURES, LIMITS, Case, assert_close, sigmoid, softmax, top_mask
from moe_mlir import Layer, MoeError, Options, Port
from moe_mlir._library import INSTANCES
from programs import run

CASE = Case(FIXTURES / "qwen3_moe-f32")
ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu_pytorch_tanh": lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
}


def draw(*shape):
    values = np.random.default_rng(shape).standard_normal(shape) / shape[-1] ** 0.5
    return values.astype(np.float32)


def apply_experts(x, gate_up, down, weights, activation="silu"):
    """`weights` has a value for each token and expert."""
    inner, width = np.einsum("th,enh->ten", x, gate_up), down.shape[-1]
    hidden = ACTIVATIONS[activation](inner[..., :width])
    if inner.shape[-1] > width:
        hidden = hidden * inner[..., width:]
    return np.einsum("te,ten,ehn->th", weights, hidden, down)


@pytest.fixture(scope="module")
def layer():
    return Layer.from_checkpoint(CASE.model)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "qwen3_moe-odd", "deepseek_v4-hash"])
def test_checkpoint(name):
    case = Case(FIXTURES / name)
    layer = Layer.from_checkpoint(case.model, case.layer, dtype=np.float32)
    more = [load_file(case.input_file)[port.name] for port in layer.inputs[1:]]
    assert_close(layer(case.input, *more), case.expected, LIMITS["f32"])


def test_layer_number_may_be_text_but_not_a_fraction():
    layer = Layer.from_checkpoint(CASE.model, str(CASE.layer))
    assert_close(layer(CASE.input), CASE.expected, LIMITS["f32"])
    with pytest.raises(ValueError, match=r"0\.5"):
        Layer.from_checkpoint(CASE.model, 0.5)


def test_layers_of_one_shape_share_their_code_but_not_their_weights():
    case = Case(FIXTURES / "mixtral")
    first = Layer.from_checkpoint(case.model)
    before = len(INSTANCES)
    second = Layer.from_checkpoint(case.model, 1)
    assert len(INSTANCES) == before
    assert first.inputs == (Port("hidden_states", "bfloat16", 40),)
    tokens = case.input.astype(ml_dtypes.bfloat16)
    assert_close(second(tokens).astype(np.float32), case.expected, LIMITS["bf16"])
    assert not np.array_equal(first(tokens), second(tokens))


def test_a_layer_starts_the_compiler_at_most_once():
    options = Options(chunk_tokens=np.int64(5))
    with mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen) as start:
        for number in range(2):
            Layer.from_checkpoint(FIXTURES / "mixtral/model", np.int64(number), options=options)
        assert start.call_count == 2
        for _ in range(2):
            Layer.from_experts(draw(3, 16, 8), draw(3, 8, 8), top_k=np.int64(2), options=options)
        assert start.call_count == 3


def test_folder_need_not_be_named_in_utf8(tmp_path):
    folder = shutil.copytree(CASE.model, tmp_path / os.fsdecode(b"\xff"))
    assert_close(Layer.from_checkpoint(folder)(CASE.input), CASE.expected, LIMITS["f32"])


def test_notes_of_the_compiler_are_warnings(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.warns(UserWarning, match="^the compiled layer is not cached"):
        Layer.from_experts(draw(2, 8, 8), draw(2, 8, 8), top_k=1, options=Options(chunk_tokens=1))


def test_state_dict():
    config = json.loads((CASE.model / "config.json").read_text())
    tensors = load_file(CASE.model / "model.safetensors")
    layer = Layer.from_state_dict(config, tensors, 0)
    assert_close(layer(CASE.input), CASE.expected, LIMITS["f32"])
    del tensors["model.layers.0.mlp.experts.3.up_proj.weight"]
    with pytest.raises(MoeError, match=r"experts\.3\.up_proj\.weight"):
        Layer.from_state_dict(config, tensors, 0)
    with pytest.raises(ValueError, match="no tensor's name has 5"):
        Layer.from_state_dict(config, tensors, 5)


@pytest.mark.parametrize("prefix", ["model.layers.", "layers."])
def test_mtp_layers_of_a_mapping_follow_the_decoders(prefix, emit):
    config = json.loads((CASE.model / "config.json").read_text())
    config |= {"num_hidden_layers": 3, "num_nextn_predict_layers": 2}
    tensors = {}
    for name, tensor in load_file(CASE.model / "model.safetensors").items():
        rest = name.removeprefix("model.layers.0.")
        tensors |= {f"{own}.{rest}": 0 * tensor for own in (f"{prefix}1", "mtp.layers.0")}
        tensors[f"mtp.layers.1.{rest}"] = tensor
    module = emit(CASE.model, "--target", "cpu")
    for layer in (
        Layer.from_state_dict(config, tensors, 4),
        Layer.from_module(module, tensors, 4, num_hidden_layers=3),
    ):
        assert_close(layer(CASE.input), CASE.expected, LIMITS["f32"])
    assert not Layer.from_state_dict(config, tensors, 1)(CASE.input).any()
    with pytest.raises(ValueError, match="MTP layers need num_hidden_layers"):
        Layer.from_module(module, tensors, 4)
    with pytest.raises(ValueError, match="only for a mapping"):
        Layer.from_module(module, CASE.model, 4, num_hidden_layers=3)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("activation", "parts", "normalize"),
    [
        ("silu", 2, True),
        ("gelu_pytorch_tanh", 2, False),
        ("relu2", 1, True),
        ("quick_gelu", 2, True),
    ],
)
def test_tensors(activation, parts, normalize):
    x, router, gate_up = 5 * draw(9, 24), draw(6, 24), draw(6, parts * 16, 24)
    down = draw(6, 16, 24).transpose(0, 2, 1)
    layer = Layer.from_tensors(
        router, gate_up, down, top_k=2, activation=activation, normalize=normalize
    )
    scores = softmax(x @ router.T)
    weights = scores * top_mask(scores, 2)
    weights /= weights.sum(-1, keepdims=True) if normalize else 1
    assert_close(layer(x), apply_experts(x, gate_up, down, weights, activation), LIMITS["f32"])


def test_experts_alone_skip_ids_that_are_out_of_range():
    tensors = load_file(CASE.model / "model.safetensors")

    def stack(name):
        return np.stack(
            [tensors[f"model.layers.0.mlp.experts.{e}.{name}.weight"] for e in range(8)]
        )

    gate_up, down = np.concatenate([stack("gate_proj"), stack("up_proj")], 1), stack("down_proj")
    x, ids = CASE.input[:4], np.array([[0, 7, 3], [2, 2, -1], [8, 5, 1], [-1, 8, 4]])
    weights = draw(4, 3).astype(np.float64)
    dense = np.einsum("tk,tke->te", weights, ids[..., None] == np.arange(8))
    for experts in (
        Layer.from_experts(gate_up, down, top_k=3),
        Layer.from_checkpoint(CASE.model, experts_only=True),
    ):
        assert_close(experts(x, ids, weights), apply_experts(x, gate_up, down, dense), 1e-4)
    with pytest.raises(TypeError, match="'topk_ids' to hold ints, found float64"):
        experts(x, weights, ids)
    with pytest.raises(
        ValueError, match=r"'topk_weights' to have the shape \[4, 3\], found \[3, 4"
    ):
        experts(x, ids, weights.T)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_no_id_wraps_onto_an_expert(dtype):
    limits = np.iinfo(dtype)
    strays = [limits.max, limits.min or limits.max, 2**31 + 1, 2**32 + 1, 1 - 2**32, 2**63 + 1]
    strays = [stray for stray in strays if limits.min <= stray <= limits.max]
    experts = Layer.from_experts(draw(6, 32, 24), draw(6, 24, 16), top_k=2)
    x, weights = draw(len(strays), 24), draw(len(strays), 2)
    ids = np.array([[3] * len(strays), strays], dtype).T
    expected = experts(x, np.int32([[3, -1]] * len(strays)), weights)
    np.testing.assert_array_equal(experts(x, ids, weights), expected)


def test_no_token_id_wraps_into_the_table():
    case = Case(FIXTURES / "deepseek_v4-hash")
    layer, x = Layer.from_checkpoint(case.model, case.layer, dtype=np.float32), case.input[0]
    inside, outside, wide = (layer(x, np.array(id)) for id in (1, 1000, 2**32 + 1))
    assert not np.array_equal(inside, outside)
    np.testing.assert_array_equal(wide, outside)


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[::-2],
        np.asfortranarray,
        lambda x: x[:42].reshape(2, 3, 7, -1),
        lambda x: x[5],
        lambda x: x[:0],
    ],
)
def test_any_layout(layer, select):
    actual, expected = layer(select(CASE.input)), select(CASE.expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_unaligned_array(layer):
    unaligned = np.zeros(CASE.input.size + 1, np.float32)[1:].reshape(CASE.input.shape)
    unaligned[:] = CASE.input
    assert_close(layer(unaligned), CASE.expected, LIMITS["f32"])


def test_threads_share_a_layer(layer):
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda count: layer(CASE.input[:count]), range(1, 43)))
    for output in outputs:
        assert_close(output, CASE.expected[: len(output)], LIMITS["f32"])


def test_layer_can_be_copied_but_not_pickled(layer):
    assert copy.copy(layer) is copy.deepcopy(layer) is layer
    with pytest.raises(TypeError, match=r"cannot pickle a moe_mlir\.Layer"):
        pickle.dumps(layer)


def test_version_is_that_of_the_build(build_dir):
    assert run(build_dir / "bin/moe-run", "--version").split()[1].decode() == moe_mlir.__version__
    assert not hasattr(moe_mlir, "version")


def test_child_of_a_fork(layer):
    def check():
        assert_close(layer(CASE.input), CASE.expected, LIMITS["f32"])

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f, x: f(x.astype(np.float64)), TypeError, "hold float32, found float64"),
        (lambda f, x: f(x[:, 1:]), ValueError, r"shape \[43, 32\], found \[43, 31\]"),
        (lambda f, x: f(x, x), TypeError, r"inputs \(hidden_states\), found 2"),
        (lambda f, x: f(x.tolist()), TypeError, "all numpy arrays, or all torch tensors"),
        (lambda f, x: f(x, group_tokens=50), ValueError, "only for a layer whose tokens are split"),
    ],
)
def test_bad_call(layer, call, error, message):
    with pytest.raises(error, match=message):
        call(layer, CASE.input)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"layer": 3}, MoeError, "^[^:]*config.json: layer 3 is out of range"),
        ({"dtype": "int32"}, ValueError, "expected a dtype of bfloat16"),
        ({"device": "mps"}, ValueError, "found 'mps'"),
        ({"device": "cuda:99"}, MoeError, "cannot use.*'cuda:99'"),
        ({"device": 99}, MoeError, "cannot use.*'cuda:99'"),
        ({"device": -1}, ValueError, "found 'cuda:-1'"),
        ({"options": {"chunk_tokens": 8}}, TypeError, "moe_mlir.Options, found dict"),
        ({"options": {}}, TypeError, "moe_mlir.Options, found dict"),
        ({"options": Options(chunk_tokens=0)}, MoeError, "chunk-tokens must be at least 1"),
        ({"options": Options(pipelining="often")}, MoeError, "expected the pipelining auto"),
        ({"options": Options(parallel="tp=2,ep=1")}, MoeError, "rank"),
        ({"group": "world"}, TypeError, "expected a torch.distributed group"),
    ],
)
def test_bad_request(keywords, error, message):
    with pytest.raises(error, match=message):
        Layer.from_checkpoint(CASE.model, **keywords)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (CASE.model / "config.json", "is a file; name the checkpoint's folder"),
        (CASE.model / "model.safetensors", "is a file; name the checkpoint's folder"),
        (CASE.model / "missing", "there is no folder"),
    ],
)
def test_checkpoint_must_be_a_folder(path, message):
    with pytest.raises(MoeError, match=message):
        Layer.from_checkpoint(path)


def test_bad_weights_for_a_module(emit):
    module = emit(CASE.model, "--target=cpu")
    with pytest.raises(MoeError, match="holds no weights; name the checkpoint's folder"):
        Layer.from_module(module, CASE.model / "config.json")
    with pytest.raises(ValueError, match="layer to be at least 0, found -1"):
        Layer.from_module(module, CASE.model, -1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"down": draw(6, 16, 24)}, ValueError, r"found \[6, 32, 24\] and \[6, 16, 24\]"),
        ({"router": draw(5, 24)}, MoeError, r"'router' to have shape \[6, 24\], found \[5, 24\]"),
        ({"down": np.zeros((6, 24, 16), np.int8)}, TypeError, "found int8"),
        ({"top_k": 7}, ValueError, "from 1 to 6, found 7"),
        ({"activation": "mish"}, ValueError, "found mish"),
    ],
)
def test_bad_tensors(changes, error, message):
    good = {"router": draw(6, 24), "gate_up": draw(6, 32, 24), "down": draw(6, 24, 16), "top_k": 2}
    with pytest.raises(error, match=message):
        Layer.from_tensors(**good | changes)
