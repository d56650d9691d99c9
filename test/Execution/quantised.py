"""Quantised formats as checkpoints have them: their configurations, and random tensors."""

from functools import partial

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(codes, order=range(8), dtype=np.int32):
    """Fills each element with the neighbours along the last axis, field p with `order[p]`."""
    count = len(order)
    bits = 8 * np.dtype(dtype).itemsize // count
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)]).reshape(len(codes), -1, count)
    return sum(padded[..., at] << bits * p for p, at in enumerate(order)).astype(dtype)


def draw_scales(random, rows, depth, block, size, dtype=np.float32):
    """The grid, and the scale of each value."""
    grid = random.uniform(0.5, 1.5, (-(-rows // block[0]), -(-depth // block[1]))) * size
    grid = grid.astype(dtype)
    return grid, grid.astype(float)[
        np.ix_(np.arange(rows) // block[0], np.arange(depth) // block[1])
    ]


def fp8(block, name):
    def draw(random, rows, depth):
        bits = random.integers(0, 127, (rows, depth)) + 128 * random.integers(0, 2, (rows, depth))
        codes = bits.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
        grid, scales = draw_scales(random, rows, depth, block, 1e-3)
        tensors = {"weight": codes, name: grid, "input_scale": np.ones((), np.float32)}
        return codes.astype(float) * scales, tensors

    return draw


def int8(random, rows, depth):
    codes = random.integers(-128, 128, (rows, depth), np.int8)
    grid, scales = draw_scales(random, rows, depth, (1, depth), 1e-3, ml_dtypes.bfloat16)
    return codes * scales, {"weight": codes, "weight_scale": grid}


def fp4(random, rows, depth, exponents=None, zeros=slice(0)):
    codes = random.integers(0, 16, (rows, depth))
    codes[:, zeros] &= 8
    if exponents is None:
        exponents = random.integers(120, 124, (rows, depth // 32), np.uint8)
    tensors = {
        "weight": pack(codes, range(2), np.int8),
        "scale": exponents.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu),
    }
    return FP4[codes] * 2.0 ** (exponents.repeat(32, axis=1) - 127.0), tensors


def packed_fp4(random, rows, depth, name="weight_packed"):
    values, tensors = fp4(random, rows, depth)
    codes, exponents = (tensors[part].view(np.uint8) for part in ("weight", "scale"))
    return values, {name: codes, "weight_scale": exponents}


def nvfp4(form):
    def draw(random, rows, depth):
        """The scales reach over all of e4m3, from 0 and its subnormals on, and have signs."""
        codes = random.integers(0, 16, (rows, depth))
        bits = random.choice(np.r_[0:127, 128:255], (rows, depth // 16))
        bits[::2] &= 0x9F
        grid = bits.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
        second = np.float32(random.uniform(2e-4, 6e-4))
        values = FP4[codes] * grid.astype(float).repeat(16, axis=1) * second
        codes, one = pack(codes, range(2), np.uint8), np.ones(1, np.float32)
        if form == "modelopt":
            tensors = {"weight": codes, "weight_scale_2": np.array(second), "input_scale": one}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": one / second}
            tensors["input_global_scale"] = one
        return values, tensors | {"weight_scale": grid}

    return draw


def mxfp8(name):
    def draw(random, rows, depth):
        codes = random.normal(0, 60, (rows, depth)).astype(ml_dtypes.float8_e4m3fn)
        exponents = random.integers(116, 120, (rows, depth // 32), np.uint8)
        scales = 2.0 ** (exponents.repeat(32, axis=1) - 127.0)
        return codes.astype(float) * scales, {"weight": codes, name: exponents}

    return draw


def signed_int4(is_packed, name):
    def draw(random, rows, depth):
        codes = random.integers(-8, 8, (rows, depth))
        grid, scales = draw_scales(random, rows, depth, (1, 64), 0.02)
        stored = pack(codes & 15, range(2), np.int8) if is_packed else codes.astype(np.int8)
        return codes * scales, {"weight": stored, name: grid}

    return draw


def blocks_with_zeros(bits, block):
    def draw(random, rows, depth):
        half = 2 ** (bits - 1)
        codes = random.integers(-half, half, (rows, depth))
        grid, scales = draw_scales(random, rows, depth, block, 0.16 / half)
        points = random.integers(-half, half, grid.shape, np.int8)
        spread = points[np.ix_(np.arange(rows) // block[0], np.arange(depth) // block[1])]
        tensors = {"weight_packed": pack(codes + half, range(32 // bits)), "weight_scale": grid}
        return (codes - spread) * scales, tensors | {"weight_zero_point": points}

    return draw


def integers(form, *, bits=4, group=64, shuffled=False, zeros=True, version=2):
    def draw(random, rows, depth):
        limit, order = 2**bits, range(32 // bits)
        codes = random.integers(0, limit, (rows, depth))
        groups = (random.permutation(depth) if shuffled else np.arange(depth)) // group
        grid, _ = draw_scales(random, rows, depth, (1, group), 0.32 / limit, np.float16)
        points = random.integers(0, limit, grid.shape) if zeros else np.full(grid.shape, limit // 2)
        values = (codes - points[:, groups]) * grid.astype(float)[:, groups]
        groups = groups.astype(np.int32)
        if form == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            packed = {"qweight": pack(codes.T, order), "qzeros": pack(points.T, order)}
            return values, packed | {"scales": grid.T}
        if form == "gptq":
            # Version 1 subtracts from whole words, so a zero point of 0 borrows from the next.
            words = pack(points.T, order) - pack(np.full(points.T.shape, 2 - version), order)
            packed = {"qweight": pack(codes, order).T, "qzeros": words}
            return values, packed | {"scales": grid.T, "g_idx": groups}
        tensors = {"weight_packed": pack(codes, order), "weight_scale": grid}
        tensors["weight_shape"] = np.array([rows, depth])
        tensors |= {"weight_zero_point": pack(points.T, order).T} if zeros else {}
        return values, tensors | ({"weight_g_idx": groups} if shuffled else {})

    return draw


def compressed(form, inputs=None, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": f"{form}-quantized",
        "config_groups": {"group_0": {"weights": weights, "input_activations": inputs}},
    }


FP8 = {"quant_method": "fp8"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = GPTQ | {"quant_method": "awq"}
W4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
INT8_TOKENS = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
FP8_TOKENS = INT8_TOKENS | {"type": "float"}
FP8_BLOCK = FP8 | {"weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
W8 = W4 | {"num_bits": 8}
FORMATS = {
    "fp8-block": (FP8 | {"weight_block_size": [64, 128]}, fp8((64, 128), "weight_scale_inv")),
    "fp8-tensor": (FP8 | {"activation_scheme": "static"}, fp8((999, 999), "weight_scale")),
    "fp8-small-blocks": (
        FP8 | {"weight_block_size": [4, 32], "scale_fmt": "ue8m0"},
        fp8((4, 32), "weight_scale_inv"),
    ),
    "fp8-channel": (
        compressed("float", FP8_TOKENS, strategy="channel"),
        fp8((1, 999), "weight_scale"),
    ),
    "fp8-token-groups": (
        compressed(
            "float",
            FP8_TOKENS | {"strategy": "group", "group_size": 32},
            strategy="block",
            block_structure=[128, 128],
        ),
        fp8((128, 128), "weight_scale"),
    ),
    "fp8-weights-only": (compressed("float", strategy="channel"), fp8((1, 999), "weight_scale")),
    "fp4": (FP8_BLOCK | {"dequantize": True}, fp4),
    "fp4-fp8": (FP8_BLOCK | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}, fp4),
    "w4-fp8": (compressed("pack", FP8_TOKENS, **W4), integers("packed", zeros=False)),
    "w4-fp8-zeros": (compressed("pack", FP8_TOKENS, **W4, symmetric=False), integers("packed")),
    "int8": (compressed("int", INT8_TOKENS, strategy="channel"), int8),
    "int8-weights-only": (compressed("int", strategy="channel"), int8),
    "w4a8": (compressed("pack", INT8_TOKENS, **W4), integers("packed", zeros=False)),
    "w4a8-zeros": (compressed("pack", INT8_TOKENS, **W4, symmetric=False), integers("packed")),
    "w4a16": (compressed("pack", **W4), integers("packed", zeros=False)),
    "w4a16-zeros-order": (
        compressed("pack", **W4, symmetric=False, actorder="group"),
        integers("packed", shuffled=True),
    ),
    "gptq-order": (GPTQ | {"desc_act": True}, integers("gptq", shuffled=True, version=1)),
    "gptq-symmetric": (GPTQ | {"sym": True}, integers("gptq", zeros=False, version=1)),
    "gptq-v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, integers("gptq")),
    "awq": (AWQ, integers("awq")),
    "nvfp4": (NVFP4, nvfp4("modelopt")),
    "mxfp8": ({"quant_method": "mxfp8"}, mxfp8("weight_scale_inv")),
    "w8a16": (compressed("pack", **W8), integers("packed", bits=8, zeros=False)),
    "gptq-8": (GPTQ | {"bits": 8}, integers("gptq", bits=8, version=1)),
}

AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
FP4_GROUPS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# Other ways to store what those hold. They add nothing to the kernels.
STORAGES = {
    "nvfp4-packed": (
        compressed("nvfp4-pack", FP4_GROUPS | {"dynamic": "local"}, **FP4_GROUPS),
        nvfp4("packed"),
    ),
    "mxfp4-packed": (compressed("mxfp4-pack", **MX, num_bits=4), packed_fp4),
    "mxfp8-compressed": (
        compressed("mxfp8", MX | {"dynamic": True}, **MX),
        mxfp8("weight_scale"),
    ),
    "modelopt-mxfp8": (NVFP4 | {"quant_algo": "MXFP8"}, mxfp8("weight_scale")),
    "modelopt-fp8": (NVFP4 | {"quant_algo": "FP8"}, fp8((999, 999), "weight_scale")),
    "modelopt-fp8-channel": (
        NVFP4 | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        fp8((1, 999), "weight_scale"),
    ),
    "modelopt-fp8-block": (
        NVFP4 | {"quant_algo": "FP8_PB_WO", "group_size": 96},
        fp8((96, 96), "weight_scale"),
    ),
    "modelopt-mxfp4": (NVFP4 | {"quant_algo": "MXFP4"}, partial(packed_fp4, name="weight")),
    "modelopt-int8": (NVFP4 | {"quant_algo": "W8A16"}, int8),
    "w4a16-zeros-tensor": (
        compressed("pack", **W4 | {"strategy": "tensor"}, symmetric=False),
        blocks_with_zeros(4, (999, 999)),
    ),
    "w8a16-zeros-block": (
        compressed("pack", **W8 | {"strategy": "block"}, symmetric=False, block_structure=[32, 64]),
        blocks_with_zeros(8, (32, 64)),
    ),
    "w8a16-zeros": (compressed("pack", **W8, symmetric=False), integers("packed", bits=8)),
    "naive-int4": (compressed("naive", FP8_TOKENS, **W4), signed_int4(False, "weight_scale")),
    "w4afp8": ({"quant_method": "w4afp8", "group_size": 64}, signed_int4(True, "weight_scale_inv")),
    "gptq-8-symmetric": (
        GPTQ | {"bits": 8, "sym": True, "desc_act": True},
        integers("gptq", bits=8, zeros=False, version=1, shuffled=True),
    ),
    "auto-round": (AUTO_ROUND, integers("gptq", version=1)),
    "auto-round-plain": (AUTO_ROUND | {"packing_format": "auto_round"}, integers("gptq")),
    "auto-round-awq": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, integers("awq")),
}

# Configurations that mean the format even without its tensors.
SCHEMES = {name: scheme for name, (scheme, _) in FORMATS.items()} | {
    "fp4": {"quant_method": "mxfp4"}
}

# What --quantize takes, with the limit of its activations.
CONVERSIONS = {"fp8": 6e-2, "int8": 2.5e-2, "w4a8": 2.5e-2, "w4a16": 1.5e-2}

# For each kind of pipeline: narrow and wide tiles, ping-pong, clusters, split-K and deep stages.
NARROW = "tile_rows=8 tile_columns=64 consumers=1 tile_k=256 stages=2 dynamic_scheduler=1"
PING_PONG = "tile_rows=32 tile_columns=128 ping_pong=1 tile_k=128 stages=2 down.k_splits=2"
CLUSTERS = "tile_rows=192 row_step=32 tile_columns=256 cluster_size=2 tile_k=128 stages=2"
ROWS_AS_A = [
    f"{fields} gate_up.rows_as_a=1 down.rows_as_a=1"
    for fields in (
        "tile_rows=128 tile_columns=256 cluster_size=1 stages=2",
        "tile_rows=256 tile_columns=256 cluster_size=2",
        "tile_rows=192 tile_columns=64 ping_pong=1 lookahead=0 down.k_splits=2",
    )
]
# A stage of these is one batch of MMAs.
ONE_PART = "tile_rows=144 tile_columns=128 ping_pong=0 cluster_size=1 tile_k=128"
# A stage of these has groups of scales that are left over when lanes share them out in fours.
ODD_GROUPS = ["tile_rows=8 tile_columns=128 consumers=2 ping_pong=0 tile_k=192"]
SCHEDULES = {
    "fp8-block": [
        NARROW,
        PING_PONG,
        CLUSTERS,
        "tile_rows=128 row_step=64 tile_columns=256 cluster_size=1 rows_as_a=0",
        *ROWS_AS_A,
    ],
    "fp8-channel": ROWS_AS_A[:1],
    "fp8-tensor": ROWS_AS_A[:1],
    "fp4-fp8": [NARROW, PING_PONG, CLUSTERS, ONE_PART],
    "w4a8": [ONE_PART],
    "w4-fp8-zeros": [NARROW, CLUSTERS],
    "fp8-small-blocks": [NARROW, "tile_rows=32 tile_columns=64 consumers=1"],
    "fp8-token-groups": [CLUSTERS, ROWS_AS_A[0]],
    "int8": [NARROW, PING_PONG, CLUSTERS],
    "w4a8-zeros": [NARROW, CLUSTERS],
    "fp4": [
        NARROW,
        PING_PONG,
        "tile_rows=256 row_step=128 tile_columns=128 cluster_size=1 ping_pong=0 tile_k=64",
        *ODD_GROUPS,
    ],
    "nvfp4": [NARROW, PING_PONG, CLUSTERS],
    "awq": [NARROW, CLUSTERS],
}


def write_checkpoints(parent, name, config=None, changes=None, *, shape):
    """Writes a quantised folder, and a float one. A change of None removes a tensor."""
    own, draw = (FORMATS | STORAGES)[name]
    random = np.random.default_rng(0)
    floats, stored = {}, {}
    for tensor, sizes in shape.tensor_shapes().items():
        if ".experts." not in tensor:
            floats[tensor] = stored[tensor] = random.normal(size=sizes).astype(np.float32)
            continue
        values, parts = draw(random, *sizes)
        floats[tensor] = values.astype(np.float32)
        stored |= {tensor.removesuffix("weight") + key: part for key, part in parts.items()}
    folders = parent / "quantised", parent / "float"
    for folder, tensors, scheme in zip(
        folders, (stored | (changes or {}), floats), (config or own, None), strict=True
    ):
        folder.mkdir()
        shape.write_config(folder, quantization_config=scheme)
        kept = {key: part.copy() for key, part in tensors.items() if part is not None}
        save_file(kept, folder / "model.safetensors")
    return folders
