"""Experts' tensors as engines hold them, and what they compute, in plain torch."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from moe_mlir import ExpertsConfig, Format

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def transposed(tensor):
    """The same values, stored with the last two dimensions swapped."""
    return tensor.mT.contiguous().mT


def padded(tensor, columns=8):
    """The same values, as a slice of a larger tensor that is full of other bits."""
    shape = [size + 8 for size in tensor.shape[:-1]] + [tensor.shape[-1] + columns]
    whole = torch.full([*shape[:-1], shape[-1] * tensor.itemsize], 255, dtype=torch.uint8)
    part = whole.view(tensor.dtype)[tuple(map(slice, tensor.shape))]
    return part.copy_(tensor)


def pack_fields(values, dimension, dtype, order=None, bits=4):
    count = 8 * dtype.itemsize // bits
    groups = values.movedim(dimension, -1).unflatten(-1, (-1, count)).long()
    words = (groups[..., order or slice(None)] << bits * torch.arange(count)).sum(-1)
    return words.to(dtype).movedim(-1, dimension).contiguous()


def spread_scales(scales, rows, columns, block, parts):
    """One for each weight. With several `parts`, blocks of rows start anew in each."""
    by_column = scales[..., torch.arange(columns) // (block[1] or columns)]
    size = rows // parts
    each = scales.shape[1] // parts
    row = torch.arange(rows)
    return by_column[:, row // size * each + row % size // (block[0] or size)]


@dataclass(frozen=True)
class Scheme:
    """How to draw a quantised matrix."""

    format: Format
    scale_type: torch.dtype = torch.float32
    container: torch.dtype = torch.int32
    has_zeros: bool = False
    is_reordered: bool = False
    is_static: bool = False
    is_transposed: bool = False
    #: Whether the blocks of rows are counted over both projections.
    spans_parts: bool = False
    #: Whether integers of 8 bits lie four to an int32.
    is_in_words: bool = False

    def store_bytes(self, values, dimension):
        if self.is_in_words:
            return pack_fields(values + 128, dimension, torch.int32, bits=8)
        return values.to(torch.int8)

    def draw_zeros(self, grid):
        if self.format.codec == "int8":
            zeros = torch.randint(-128, 128, grid)
            stored, ones = self.store_bytes(zeros, 1), 0x01010101
        else:
            zeros = torch.randint(16, grid)
            order = AWQ_ORDER if self.format.packing == "awq" else None
            stored, ones = pack_fields(zeros, 1, self.container, order), 0x11111111
        return stored - ones if self.format.zeros_less_one else stored, zeros

    def draw_values(self, shape):
        codec = self.format.codec
        if codec == "e4m3":
            stored = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
            return stored, stored.float()
        if codec == "int8":
            values = torch.randint(-128, 128, shape)
            return self.store_bytes(values, 2), values.float()
        codes = torch.randint(16, shape)
        if self.format.packing == "awq":
            return pack_fields(codes, 1, torch.int32, AWQ_ORDER), codes.float()
        stored = pack_fields(codes, 2, self.container)
        return stored, E2M1[codes] if codec == "e2m1" else codes.float()

    def draw(self, name, shape, parts):
        """The tensors, and the weights that they stand for."""
        experts, rows, columns = shape
        block = self.format.block
        parts = 1 if self.spans_parts else parts
        stored, values = self.draw_values(shape)
        blocks = parts * -(-rows // parts // (block[0] or rows))
        grid = experts, blocks, -(-columns // (block[1] or columns))
        scales = (0.5 + torch.rand(grid)) / (values.std() * columns**0.5)
        if self.scale_type is torch.uint8:
            exponents = scales.log2().round()
            tensors, scales = {"_scales": (exponents + 127).to(torch.uint8)}, 2**exponents
        elif self.scale_type is torch.float8_e4m3fn:
            second = (0.25 + torch.rand(experts, parts)) * scales.max() / 100
            by_row = second.repeat_interleave(rows // parts, 1)[..., None]
            first = (scales / by_row).to(self.scale_type)
            tensors = {"_scales": first, "_global_scales": second.squeeze(1)}
            scales = first.float() * by_row
        else:
            tensors = {"_scales": scales.to(self.scale_type)}
            scales = tensors["_scales"].float()
        zeros = torch.full(grid, 8 if self.format.codec == "int4" else 0)
        if self.has_zeros:
            tensors["_zeros"], zeros = self.draw_zeros(grid)
        scales, zeros = (spread_scales(t, rows, columns, block, parts) for t in (scales, zeros))
        if self.is_reordered:
            order = torch.stack([torch.randperm(columns) for _ in range(experts)])
            scales, zeros = (t.gather(2, order[:, None].expand(shape)) for t in (scales, zeros))
            tensors["_groups"] = (order // block[1]).int()
        tensors[""] = stored
        if self.is_transposed:
            tensors = {key: transposed(t) if t.dim() == 3 else t for key, t in tensors.items()}
        if self.is_static:
            peak = 448 if self.format.inputs == "e4m3" else 127
            largest = 5 if name == "gate_up" else 12
            tensors["_input_scales"] = (1 + torch.rand(experts) / 4) * largest / peak
        return {name + key: tensor for key, tensor in tensors.items()}, (values - zeros) * scales


BLOCK_FP8 = Scheme(Format(codec="e4m3", block=(128, 128), inputs="e4m3", input_group=128))
GPTQ = Scheme(Format(codec="int4", block=(1, 32)), torch.float16, is_transposed=True)
NVFP4 = Scheme(Format(codec="e2m1", block=(1, 16)), torch.float8_e4m3fn, torch.uint8)
W8A16 = Scheme(Format(codec="int8", block=(1, 64)), torch.bfloat16, is_in_words=True)
BYTE_SCHEMES = {
    "fp8-block": BLOCK_FP8,
    "fp8-ue8m0": replace(
        BLOCK_FP8, format=replace(BLOCK_FP8.format, power_of_two=True), scale_type=torch.uint8
    ),
    "fp8-channel": Scheme(Format(codec="e4m3", inputs="e4m3"), torch.bfloat16),
    "fp8-tensor": Scheme(Format(codec="e4m3", block=(0, 0), inputs="e4m3"), is_static=True),
    "fp8-one-scale": Scheme(Format(codec="e4m3", block=(0, 0), inputs="e4m3"), spans_parts=True),
    "fp8-groups": Scheme(Format(codec="e4m3", block=(1, 32)), is_transposed=True),
    "int8": Scheme(Format(codec="int8", inputs="int8")),
    "mxfp8": Scheme(
        Format(codec="e4m3", block=(1, 32), inputs="e4m3", input_group=32, power_of_two=True),
        torch.uint8,
    ),
}
#: No kernel reads these in place.
PACKED_SCHEMES = {
    "nvfp4": NVFP4,
    "w8a16": W8A16,
    "int8-zeros": replace(W8A16, is_in_words=False, has_zeros=True),
    "gptq-int8-v1-order": replace(
        W8A16,
        format=replace(W8A16.format, zeros_less_one=True),
        has_zeros=True,
        is_reordered=True,
        is_transposed=True,
    ),
    "gptq": GPTQ,
    "gptq-v1-order": replace(
        GPTQ, format=replace(GPTQ.format, zeros_less_one=True), has_zeros=True, is_reordered=True
    ),
    "awq": replace(GPTQ, format=replace(GPTQ.format, packing="awq"), has_zeros=True),
    "int4-bytes": Scheme(
        Format(codec="int4", block=(1, 64)), torch.bfloat16, torch.uint8, has_zeros=True
    ),
    "int4-channel": Scheme(Format(codec="int4"), torch.bfloat16),
    "w4a8": Scheme(Format(codec="int4", block=(1, 128), inputs="int8", input_group=128)),
    "w4-fp8": Scheme(Format(codec="int4", block=(1, 64), inputs="e4m3"), has_zeros=True),
    "mxfp4": Scheme(Format(codec="e2m1", block=(1, 32)), torch.uint8, torch.uint8),
    "mxfp4-fp8": Scheme(
        Format(codec="e2m1", block=(1, 32), inputs="e4m3"), torch.uint8, torch.uint8
    ),
}


def route(logits, config, correction):
    routing = config.routing
    scores = {
        "softmax": lambda z: z.softmax(-1),
        "sigmoid": torch.sigmoid,
        "sqrtsoftplus": lambda z: functional.softplus(z).sqrt(),
    }[routing.scoring](logits)
    ranking = scores + correction
    if routing.groups:
        groups = ranking.unflatten(-1, (routing.groups[0], -1))
        best = groups.topk(1 if routing.group_score == "max" else 2).values.sum(-1)
        is_kept = best >= best.topk(routing.groups[1]).values[:, -1:]
        ranking = groups.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    ids = ranking.argsort(descending=True, stable=True)[:, : config.top_k]
    weights = scores.gather(1, ids)
    return ids, routing.scale * weights / (weights.sum(-1, True) if routing.normalize else 1)


class Case:
    """Draws tensors for a config. `weights` has the matrices that they stand for."""

    def __init__(
        self,
        sizes=(5, 192, 144),
        dtype=torch.bfloat16,
        *,
        scheme=None,
        arrange=None,
        is_gated=True,
        has_biases=False,
        seed=0,
        **config,
    ):
        torch.manual_seed(seed)
        self.experts, self.hidden, width = sizes
        self.is_gated, self.dtype = is_gated, dtype
        format = scheme and scheme.format
        self.config = ExpertsConfig(**{"top_k": 2, "dtype": dtype, "format": format} | config)
        self.tensors, self.weights = {}, {}
        for name, parts, rows, columns in (
            ("gate_up", 1 + is_gated, width, self.hidden),
            ("down", 1, self.hidden, width),
        ):
            shape = self.experts, parts * rows, columns
            if scheme:
                tensors, weights = scheme.draw(name, shape, 1 if self.config.interleaved else parts)
            else:
                weights = (torch.randn(shape) / columns**0.5).to(dtype)
                tensors = {name: weights.clone()}
            if has_biases:
                tensors[f"{name}_bias"] = torch.randn(shape[:2]).to(dtype)
            self.tensors |= tensors
            self.weights[name] = weights.double()
            if arrange:
                self.tensors[name] = arrange(self.tensors[name])

    def draw_inputs(self, tokens):
        config = self.config
        x = torch.randn(tokens, self.hidden).to(self.dtype)
        count = len(self.tensors.get("expert_map", range(self.experts)))
        routing_dtype = config.routing_dtype or torch.float32
        if "router" in self.tensors:
            return (x,)
        if config.routing:
            return x, torch.randn(tokens, count).to(routing_dtype)
        ids = torch.rand(tokens, max(count + 1, config.top_k)).topk(config.top_k).indices - 1
        ids[0, 0] = 0
        weights = torch.rand(tokens, config.top_k).to(routing_dtype)
        return x, ids.to(config.ids_dtype or torch.int32), weights

    def get(self, name):
        return self.tensors[name].double() if name in self.tensors else torch.zeros(self.experts, 1)

    def activate(self, projected):
        activation = self.config.activation
        parts = projected.chunk(1 + self.is_gated, -1)
        if self.config.interleaved:
            parts = projected[..., 0::2], projected[..., 1::2]
        if callable(activation):
            return activation(*parts)
        first = {"silu": functional.silu, "relu2": lambda x: x.relu() ** 2}[activation](parts[0])
        return first * parts[1] if self.is_gated else first

    def compute(self, x, *routing):
        """In f64."""
        config, x = self.config, x.double()
        if config.routing:
            bias, correction = (self.tensors.get(n, 0) for n in ("router_bias", "correction"))
            logits = routing[0].double() if routing else x @ self.get("router").T + bias
            routing = route(logits, config, correction)
        ids, weights = routing[0].long(), routing[1].double()
        table = self.tensors.get("expert_map", torch.arange(self.experts))
        ids = torch.where((ids >= 0) & (ids < len(table)), table[ids.clamp(0, len(table) - 1)], -1)
        terms = x.new_zeros(*ids.shape, self.hidden)
        for expert in range(self.experts):
            token, choice = (ids == expert).nonzero().T
            weight = weights[token, choice, None]
            before, after = (weight, 1) if config.weight_on_input else (1, weight)
            projected = before * x[token] @ self.weights["gate_up"][expert].T
            hidden = self.activate(projected + self.get("gate_up_bias")[expert])
            output = hidden @ self.weights["down"][expert].T + self.get("down_bias")[expert]
            terms[token, choice] = after * output
        return config.scale * (terms.sum(1) if config.combine else terms)

    def get_limit(self):
        inputs = self.config.format and self.config.format.inputs
        if self.dtype is torch.float32:
            return 1e-5
        if inputs == "e4m3" or "down_input_scales" in self.tensors:
            return 6e-2
        return 2.5e-2 if inputs else 1.5e-2

    def check(self, output, inputs, limit=None):
        """The whole output is within the limit, and each token within three times that."""
        expected = self.compute(*inputs)
        assert output.shape == expected.shape
        assert output.dtype is self.dtype
        limit = limit or self.get_limit()
        error, size = (t.flatten(1).norm(dim=1) for t in (output - expected, expected))
        assert error.norm() <= limit * size.norm()
        assert (error <= 3 * limit * size).all()


def get_bits(tensor):
    return tensor.contiguous().view(torch.uint8)
