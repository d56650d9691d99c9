"""The JSON request through which Python has a layer compiled."""

import copy
import json
import os
import shutil

import pytest

from harness import FIXTURES, Shape

MIXTRAL = FIXTURES / "mixtral/model"
SHAPE = Shape(hidden=16, width=8, experts=3, top_k=2)
SMALL = {"chunk-tokens": 1}


def outline(shapes, dtype="f32"):
    return {name: {"dtype": dtype, "shape": list(shape)} for name, shape in shapes.items()}


def describe_checkpoint(layer=0, dtype="f32", **overrides):
    config = SHAPE.config(num_hidden_layers=2, **overrides)
    return {"config": config, "tensors": outline(SHAPE.tensor_shapes(layer), dtype), "layer": layer}


EXPERTS = {
    "experts": {"top-k": 2, "activation": "silu"},
    "tensors": outline({"gate_up": (3, 16, 16), "down": (3, 16, 8)}),
}


@pytest.fixture
def module(tmp_path):
    return tmp_path / "layer.moe"


@pytest.fixture
def send_text(moe_run, tmp_path):
    def send_text(text):
        path = tmp_path / "request.json"
        path.write_text(text)
        result = moe_run("--internal-request", path)
        assert result.stderr == ""
        return json.loads(result.stdout)

    return send_text


@pytest.fixture
def send(send_text, module):
    def send(model, **more):
        module.unlink(missing_ok=True)
        request = {"model": model, "sharding": SMALL, "output": str(module)} | more
        return send_text(json.dumps(request))

    return send


@pytest.mark.parametrize(
    ("request_keys", "flags"),
    [
        ({}, "--target=cpu"),
        (
            {"sharding": SMALL | {"ranks": 2, "dispatcher": "all-to-all", "batch-invariant": True}},
            "--target=cpu --ranks=2 --dispatcher=all-to-all --batch-invariant",
        ),
        ({"gpu": {"capability": 90, "multiprocessors": 7}}, "--target=sm_90a --multiprocessors=7"),
        ({"gpu": {"capability": 75}}, "--target=sm_75"),
    ],
)
def test_module_is_that_of_the_flags(moe_run, send, module, tmp_path, request_keys, flags):
    model = {"checkpoint": str(MIXTRAL), "layer": 1, "dtype": "f16", "experts-only": True}
    assert send(model, **request_keys)["layer"] == 1
    expected = tmp_path / "expected.moe"
    options = ["--layer=1", "--dtype=f16", "--experts-only", "--chunk-tokens=1", *flags.split()]
    moe_run(MIXTRAL, *options, "--emit=module", "-o", expected)
    assert module.read_bytes() == expected.read_bytes()


def test_described_checkpoint_needs_no_files(moe_run, send, module, tmp_path):
    assert send(describe_checkpoint(1, "bf16"))["layer"] == 1
    config, expected = SHAPE.write_config(tmp_path, num_hidden_layers=2), tmp_path / "expected.moe"
    moe_run(
        config, "--layer=1", "--target=cpu", "--chunk-tokens=1", "--emit=module", "-o", expected
    )
    assert module.read_bytes() == expected.read_bytes()


def test_known_layer_is_not_compiled(send, module):
    first = send(describe_checkpoint(0))
    assert module.exists()
    known = ["another", first["identity"]]
    assert send(describe_checkpoint(1), known=known) == first | {"layer": 1}
    assert not module.exists()


def test_identity_follows_all_that_changes_the_module(send):
    replies = [
        send(describe_checkpoint()),
        send(describe_checkpoint(dtype="bf16")),
        send(describe_checkpoint(hidden_act="relu")),
        send(describe_checkpoint(), sharding={"chunk-tokens": 2}),
        send(describe_checkpoint(), gpu={"capability": 75}),
    ]
    assert len({reply["identity"] for reply in replies}) == len(replies)


def test_function_in_steps_gives_the_code_of_its_name(send):
    steps = [{"op": "silu", "operands": [0]}, {"op": "mul", "operands": [2, 1]}]
    named = send(EXPERTS)
    assert named["layer"] is None
    stepwise = {"top-k": 2, "function": {"arguments": 2, "steps": steps, "result": 3}}
    assert send(EXPERTS | {"experts": stepwise}) == named


def test_notes_come_in_the_reply(send):
    [note] = send(EXPERTS, gpu={"capability": 75})["notes"]
    assert "without tensor cores" in note


def test_path_need_not_be_utf8(send, module, tmp_path):
    folder = os.fsencode(tmp_path) + b"/\xff"
    assert "cannot open" in send({"checkpoint": list(folder)})["error"]["message"]
    shutil.copytree(MIXTRAL, os.fsdecode(folder))
    assert send({"checkpoint": list(folder)})["layer"] == 0
    assert module.exists()


def test_launchers_variables_are_ignored(send, module, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "identity" in send(EXPERTS)
    assert module.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "invalid JSON at line 1"),
        ("[]", "request: expected an object, found []"),
        ("{}", "request: the key 'model' is missing"),
        ("[" * 100, "nested too deeply"),
    ],
)
def test_text_that_is_no_request(send_text, text, message):
    error = send_text(text)["error"]
    assert error["kind"] == "malformed"
    assert message in error["message"]


def in_steps(*steps, result=0):
    return {"top-k": 2, "function": {"arguments": 2, "steps": list(steps), "result": result}}


# Each gives a new value to one key of a good request, or removes it with None.
MALFORMED = [
    ("target", "cpu", 'request: unknown key "target"; expected one of model, gpu'),
    ("model", None, "request: the key 'model' is missing"),
    ("output", [0], "the bytes of 'output' to be from 1 to 255"),
    ("known", [1], "expected 'known' to be a list of strings"),
    ("model", 3, "with a 'checkpoint', a 'config' or 'experts'"),
    ("model.layer", 0, 'request.model: unknown key "layer"'),
    ("model.tensors", [], "expected 'tensors' to be an object"),
    ("model.tensors.down.dtype", "u4", "tensors['down']: expected 'dtype' to be one of bf16"),
    ("model.tensors.down.shape", [3, -1], "expected 'shape' to be a tensor's sizes"),
    ("model.tensors.down.shape", [2**62, 2**62], "expected 'shape' to be a tensor's sizes"),
    ("model.experts.top-k", "2", "request.model.experts: expected 'top-k' to be an integer"),
    ("model.experts.activation", None, "expected either 'activation' or 'function'"),
    ("model.experts", in_steps({"operands": [0]}), "steps[0]: the key 'op' is missing"),
    ("gpu", {"multiprocessors": 4}, "request.gpu: the key 'capability' is missing"),
    ("sharding.ranks", 0, "request.sharding: ranks must be at least 1"),
    ("sharding.capturable", 1, "expected 'capturable' to be true or false"),
]
INVALID = [
    ("model.experts.top-k", 4, "top_k to be from 1 to 3, found 4"),
    ("model.experts.activation", "mish", "relu2, silu, situ, swish, found mish"),
    ("model.tensors.down.shape", [3, 8, 16], "found [3, 16, 16] and [3, 8, 16]"),
    ("model.tensors.down", None, "has no tensor 'down'"),
    ("model.experts", in_steps({"op": "sin", "operands": [0]}), "unknown op 'sin'"),
    ("model.experts", in_steps({"op": "add", "operands": [0]}), "2 operands for 'add'"),
    ("model.experts", in_steps({"op": "neg", "operands": [2]}), "from 0 to 1, found 2"),
    ("model.experts", in_steps(result=-1), "from 0 to 1, found -1"),
]
REFUSED = [
    ("model.tensors.down.dtype", "f64", "weights of bf16, f16 or f32, found f64"),
    ("model.tensors", outline({"gate_up": (3, 0, 4), "down": (3, 4, 0)}), "widths from 1 to"),
    ("model.tensors", outline({"gate_up": (10**5, 1, 1), "down": (10**5, 1, 1)}), "16384 experts"),
    ("model.tensors.scale", {"dtype": "f32", "shape": [1]}, "unused tensor 'scale'"),
    ("model.tensors.down_bias", {"dtype": "f32", "shape": [3, 8]}, "'down_bias' to have shape"),
    ("model", describe_checkpoint(model_type="gpt2"), "config: unsupported 'model_type'"),
    ("model", describe_checkpoint(quantization_config={"quant_method": "hqq"}), "hqq"),
    ("model", describe_checkpoint() | {"config": []}, "config: expected an object"),
    ("model", describe_checkpoint() | {"layer": 1}, "no MoE tensors for layer 1"),
    ("sharding.dispatcher", "post", "got 'post'"),
]


@pytest.mark.parametrize(
    ("kind", "key", "value", "message"),
    [
        (kind, *case)
        for kind, cases in {
            "malformed": MALFORMED,
            "invalid-value": INVALID,
            "refused": REFUSED,
        }.items()
        for case in cases
    ],
)
def test_bad_request(send_text, module, kind, key, value, message):
    request = copy.deepcopy({"model": EXPERTS, "sharding": SMALL, "output": str(module)})
    *outer, last = key.split(".")
    section = request
    for name in outer:
        section = section[name]
    if value is None:
        del section[last]
    else:
        section[last] = value
    error = send_text(json.dumps(request))["error"]
    assert error["kind"] == kind
    assert message in error["message"]
    assert not module.exists()
