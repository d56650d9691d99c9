"""A model type that only a file describes, in Python and in a stored module."""

import json

import pytest

from described import make_example
from harness import assert_close
from moe_mlir import Layer, MoeError, Options


def test_python_takes_the_file(tmp_path):
    case, families = make_example(tmp_path)
    options = Options(families=families, chunk_tokens=64)
    layer = Layer.from_checkpoint(case.model, dtype="float32", options=options)
    assert_close(layer(case.input), case.expected, 1e-5)


def test_module_needs_no_file(emit, tmp_path):
    case, families = make_example(tmp_path)
    module = emit(case.model, "--families", families, "--dtype", "f32", "--target", "cpu")
    families.unlink()
    assert_close(Layer.from_module(module, case.model)(case.input), case.expected, 1e-5)

    path = case.model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"route_scale": 7}))
    with pytest.raises(MoeError, match=r"scale = 7 \(from 'route_scale'"):
        Layer.from_module(module, case.model)
