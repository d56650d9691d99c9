"""Checkpoints whose weights compress well, badly, or in between."""

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


def draw_gaussian(random, shape):
    return random.normal(0, 0.05, shape)


def draw_scattered(random, shape):
    """No group of these fits a table."""
    return draw_gaussian(random, shape) * 4.0 ** -random.integers(0, 40, shape)


def draw_with_outliers(random, shape):
    """As trained weights have them: dead rows and columns, zeros, and single large values."""
    values = draw_gaussian(random, shape)
    values[::29] *= 1e-28
    values[:, ::101] *= 1e-20
    return values * random.choice([1, 0, 1e-38, 100], shape, p=[0.97, 0.02, 0.005, 0.005])


def write_model(folder, draw, shape):
    """`draw` may be a list, with a function for each expert."""
    random = np.random.default_rng(0)
    draws = draw if isinstance(draw, list) else [draw] * shape.experts
    tensors = {}
    for name, sizes in shape.tensor_shapes().items():
        own = draws[int(name.split(".")[-3])] if "experts" in name else draw_gaussian
        tensors[name] = own(random, sizes).astype(ml_dtypes.bfloat16)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    shape.write_config(folder)
    return folder
