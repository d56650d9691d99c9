"""Activations are rounded as the scheme says, which numpy does here beside the kernels."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import LIMITS, Shape, assert_close, rounded, sigmoid, softmax
from quantised import INT8_TOKENS, compressed, write_checkpoints
from sharded import case, plan, write_input

BLOCK = "model.layers.0.mlp"
BACKENDS = ["cpu", "simulated", "cuda"]
STATIC = {
    "fp8-tensor": None,
    "int8": compressed(
        "int", INT8_TOKENS | {"strategy": "tensor", "dynamic": False}, strategy="channel"
    ),
}


def to_e4m3(values, scales):
    return np.clip(values / scales, -448, 448).astype(ml_dtypes.float8_e4m3fn) * np.float64(scales)


def to_int8(values, scales):
    return np.clip(np.rint(values / scales), -127, 127) * scales


def find_peaks(values, group):
    """The largest magnitude in each value's group."""
    return abs(values).reshape(len(values), -1, group).max(axis=2).repeat(group, axis=1)


def evaluate(floats, tokens, quantise):
    """A layer whose tokens choose all experts. `quantise` rounds the input of a projection."""
    weights = load_file(floats / "model.safetensors")
    shares = softmax(tokens @ rounded(weights[f"{BLOCK}.gate.weight"], "bf16").T)

    def multiply(values, expert, name):
        matrix = weights[f"{BLOCK}.experts.{expert}.{name}_proj.weight"]
        return quantise(np.float64(values), expert, name) @ matrix.T

    def apply(expert):
        gate, up = (multiply(tokens, expert, name) for name in ("gate", "up"))
        return multiply(rounded(gate * sigmoid(gate) * up, "bf16"), expert, "down")

    return sum(shares[:, [expert]] * apply(expert) for expert in range(shares.shape[1]))


def draw(count, hidden):
    return rounded(np.random.default_rng(0).standard_normal((count, hidden)), "bf16")


def write_static(folder, name, scales, shape):
    """`scales` has a list, by expert, for each projection."""
    changes = {
        f"{BLOCK}.experts.{expert}.{projection}_proj.input_scale": np.full((), scale, np.float32)
        for projection, each in scales.items()
        for expert, scale in enumerate(each)
    }
    return write_checkpoints(folder, name, STATIC[name], changes, shape=shape)


def assert_rounded_as(output, floats, tokens, right, wrong):
    """The run follows one way to round, and the test could tell it from the other."""
    expected = evaluate(floats, tokens, right)
    assert_close(output, expected, LIMITS["bf16"])
    distance = np.linalg.norm(evaluate(floats, tokens, wrong) - expected)
    assert distance > 2 * LIMITS["bf16"] * np.linalg.norm(expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("count", [1, 70])
def test_block_fp8_has_a_scale_for_each_128_values(run, tmp_path, count):
    run.skip_without_fp8()
    quantised, floats = write_checkpoints(tmp_path, "fp8-block", shape=Shape(384, 256, 2, 2))
    tokens = draw(count, 384)

    def by_groups(group):
        return lambda values, expert, name: to_e4m3(
            values, find_peaks(values, 128 if name == "down" else group) / 448
        )

    assert_rounded_as(run.apply(tokens, quantised), floats, tokens, by_groups(128), by_groups(384))


@pytest.mark.parametrize("name", STATIC)
@pytest.mark.parametrize(
    ("backend", "count", "options"),
    [
        case("cpu", 9, ()),
        case("cpu", 9, plan(1, 2, "all-to-all")),
        case("cpu", 9, plan(2, 1, "local")),
        case("cpu", 9, "placed"),
        case("simulated-plain", 9, ()),
        *(
            (backend, count, options)
            for backend in ("simulated", "cuda", "cuda-mma")
            # The last rounds the rows in the first product's epilogue.
            for count, options in (
                (1, ()),
                (9, ()),
                (40, ["--schedule=tile_rows=48 tile_columns=256"]),
            )
        ),
    ],
)
def test_rows_have_their_own_experts_static_scale(run, tmp_path, name, count, options):
    """The last expert's scale would round the others' rows to zero."""
    if name != "int8":
        run.skip_without_fp8()
    to_codes, unit = (to_int8, 2**-4) if name == "int8" else (to_e4m3, 2**-6)
    scales = {"gate": [unit] * 3, "up": [unit] * 3, "down": [unit, unit / 3, unit * 2**24]}
    quantised, floats = write_static(tmp_path, name, scales, Shape(160, 96, 3, 3))
    if options == "placed":
        path = tmp_path / "placement.json"
        path.write_text(json.dumps({"version": 1, "experts": 3, "slots": [2, -1, 0, 1, 0, 2]}))
        options = ["--placement", path, *plan(1, 2, "local")]
    tokens = draw(count, 160)
    assert_rounded_as(
        run.apply(tokens, quantised, *options),
        floats,
        tokens,
        lambda values, expert, name: to_codes(values, scales[name][expert]),
        lambda values, expert, name: to_codes(values, max(scales[name])),
    )


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        case("cpu", ()),
        case("cpu", plan(1, 3, "all-to-all")),
        case("simulated", ()),
        case("cuda", ()),
    ],
)
def test_token_keeps_within_its_experts_static_scales(run, tmp_path, options):
    """The first tokens take the least scale, and the last saturate at the largest."""
    first = [2.0**-6, 2.0**-6, 2.0**-2]
    scales = {"gate": first, "up": first, "down": [2.0**-5] * 3}
    quantised, floats = write_static(tmp_path, "int8", scales, Shape(160, 96, 3, 3))
    tokens = draw(12, 160)
    tokens[:3] /= 4
    tokens[9:, 5] = 64

    def within(least):
        def quantise(values, expert, name):
            own = np.clip(find_peaks(tokens, 160) / 127, least, max(first))
            return to_int8(values, scales[name][expert] if name == "down" else own)

        return quantise

    output = run.apply(tokens, quantised, *options)
    assert_rounded_as(output, floats, tokens, within(min(first)), within(max(first)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_static_scale_saturates(run, tmp_path):
    """Both products' inputs exceed 448 times the scale. Padding rows change no other row."""
    run.skip_without_fp8()
    scales = {"gate": [2.0**-9] * 2, "up": [2.0**-9] * 2, "down": [2.0**-12] * 2}
    quantised, floats = write_static(tmp_path, "fp8-tensor", scales, Shape(160, 96, 2, 2))
    tokens = draw(11, 160)
    tokens[0, 7], tokens[1, 9] = 2.0**100, -(2.0**100)

    def quantise(values, expert, name):
        assert (abs(values) > 448 * scales[name][expert]).mean() > 0.05
        return to_e4m3(values, scales[name][expert])

    padding = np.outer([np.nan, np.inf, -(2.0**100)], np.ones(160))
    output = run.apply(np.r_[tokens, 0 * tokens[:3]], quantised)
    assert_close(output[:11], evaluate(floats, tokens, quantise), LIMITS["bf16"])
    assert not output[11:].any()
    assert run.apply(np.r_[tokens, padding], quantised)[:11].tobytes() == output[:11].tobytes()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["fp8", "int8", "w4a8"])
def test_conversion_survives_a_massive_activation(run, tmp_path, name):
    """As in a trained model's first token: one value is 3000 times the rest, and weighs little."""
    shape, random = Shape(256, 128, 2, 2), np.random.default_rng(0)
    tensors = {key: random.normal(0, 0.1, size) for key, size in shape.tensor_shapes().items()}
    for key, values in tensors.items():
        values[:, 7] *= "down_proj" in key
    save_file(
        {key: np.float32(values) for key, values in tensors.items()}, tmp_path / "model.safetensors"
    )
    shape.write_config(tmp_path)
    tokens = draw(20, 256)
    tokens[:, 7] = 15
    tokens[0, 7] = 3000
    check = run.report(tmp_path, "--quantize", name, "--check", *write_input(tmp_path, tokens))
    check = check["runs"][0]["check"]
    assert check["median_token_error"] < check["limit"]
    assert check["worst_token_error"] < check["token_limit"]
