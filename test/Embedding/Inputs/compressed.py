"""compressed.py MODULE MODEL: loads compressed weights on the first GPU, and runs them."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

import cuda_api
from moe_mlir._library import Instance, MoeError, Source


def upload(array):
    memory = cuda_api.allocate(array.nbytes)
    cuda_api.upload(memory, array)
    return memory


def load_over(garbage):
    """Returns the memory, and its bytes."""
    before = np.full(instance.weight_bytes, garbage, np.uint8)
    memory = upload(before)
    with pytest.raises(MoeError, match="holds no weights that were loaded"):
        instance.count_weight_bytes(memory.value)
    instance.load_weights(Source(sys.argv[2]), None, memory.value)
    return memory, cuda_api.download(memory, before).astype(np.uint8)


def run(weights):
    size, output = instance.find_workspace_bytes(len(tokens)), upload(np.zeros_like(tokens))
    buffers = cuda_api.allocate(size).value, size, upload(tokens).value, output.value
    instance.forward(0, len(tokens), len(tokens), weights.value, *buffers)
    return cuda_api.download(output, tokens)


cuda_api.start()
instance = Instance(sys.argv[1], 0, 0, 1, None)
tokens = np.random.default_rng(0).normal(size=(5, instance.inputs[0].width))
tokens = tokens.astype(ml_dtypes.bfloat16)

whole, packed = load_over(255)
used = instance.count_weight_bytes(whole.value)
assert 0.755 < used / instance.weight_bytes < 0.9
# What was in the memory before must not end up in a file of these bytes.
assert not packed[used:].any()
np.testing.assert_array_equal(load_over(0)[1], packed)

part = upload(packed[:used])
assert instance.count_weight_bytes(part.value) == used
expected = run(whole)
assert expected.any()
np.testing.assert_array_equal(run(part), expected)
