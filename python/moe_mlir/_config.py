"""What the tensors of experts leave open: their formula, and how they are quantised."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    import torch

#: A name, or a torch function of the gate and the up projection, or of the latter alone.
Activation: TypeAlias = "str | Callable[..., torch.Tensor] | dict[str, Any]"


def check_finite(name: str, value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"expected {name} to be finite, found {value}")
    return float(value)


@dataclass(frozen=True, kw_only=True)
class Format:
    """How `gate_up` and `down` are quantised: `weight = (value - zero) * scale`."""

    codec: Literal["e4m3", "int8", "int4", "e2m1"]
    #: The rows and the columns that share a scale. 0 is all that a projection has.
    block: tuple[int, int] = (1, 0)
    #: Which values share an element, lowest first: neighbours along a row, as in GPTQ and MXFP4,
    #: or neighbouring rows in AWQ's order.
    packing: Literal["columns", "awq"] = "columns"
    #: Whether each word of zero points is less by a word of ones, as in GPTQ's version 1.
    zeros_less_one: bool = False
    #: What the inputs of both GEMMs are rounded to, and how many values share a scale (0: all).
    inputs: Literal["e4m3", "int8"] | None = None
    input_group: int = 0
    #: Whether those scales are rounded up to a power of two.
    power_of_two: bool = False

    def describe(self) -> dict[str, Any]:
        rows, columns = self.block
        keys = {
            "codec": str(self.codec),
            "block-rows": operator.index(rows),
            "block-columns": operator.index(columns),
            "packing": str(self.packing),
            "zeros-less-one": bool(self.zeros_less_one),
            "input-group": operator.index(self.input_group),
            "power-of-two": bool(self.power_of_two),
        }
        return keys if self.inputs is None else keys | {"inputs": str(self.inputs)}


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How logits choose experts. The tensor `correction` is added to the scores for the choice."""

    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    #: Whether a token's weights are divided by their sum. They are multiplied by `scale` after.
    normalize: bool = True
    scale: float = 1.0
    #: The number of groups of experts, and how many of the best a token may choose from.
    groups: tuple[int, int] | None = None
    #: Whether a group ranks by its best score, or by the sum of its best two.
    group_score: Literal["max", "top2_sum"] = "top2_sum"

    def describe(self) -> dict[str, Any]:
        keys = {
            "scoring": str(self.scoring),
            "normalize": bool(self.normalize),
            "scale": check_finite("the routing's scale", self.scale),
            "group-score": str(self.group_score),
        }
        if self.groups is not None:
            count, keep = map(operator.index, self.groups)
            keys |= {"groups": count, "kept-groups": keep}
        return keys


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    top_k: int
    activation: Activation = "silu"
    #: Whether the gate's rows alternate with those of the up projection, or else come first.
    interleaved: bool = False
    #: Whether a routing weight multiplies its expert's input, and not its output.
    weight_on_input: bool = False
    #: Multiplies the output.
    scale: float = 1.0
    #: Without it the output is `[..., top_k, hidden]`, with each choice's weighted term.
    combine: bool = True
    #: With it a call takes logits in place of ids and weights, or neither if there is a `router`.
    routing: Routing | None = None
    #: Whether the matrices are packed first. Otherwise every call reads them in place.
    packed: bool = False
    #: Whether compressed matrices keep no room for outliers that they do not have.
    compact: bool = False
    #: Of matrices that are quantised already.
    format: Format | None = None
    #: What matrices of floats are converted to as they are packed.
    quantize: Literal["fp8", "int8", "w4a16", "w4a8"] | None = None
    #: Of the tokens. By default that of `down`, or bfloat16 if it is quantised.
    dtype: "torch.dtype | None" = None
    #: What a call is given without a conversion: ids of int32 (the default) or int64, and routing
    #: weights or logits of float32 (the default), bfloat16 or float16.
    ids_dtype: "torch.dtype | None" = None
    routing_dtype: "torch.dtype | None" = None


@dataclass(frozen=True)
class ClampedSwiglu:
    """`g * sigmoid(alpha * g) * (u + beta)`, for `g = min(gate, limit)` and
    `u = clamp(up, -limit, limit)`. gpt-oss has `ClampedSwiglu(7.0, alpha=1.702, beta=1.0)`."""

    limit: float
    alpha: float = 1.0
    beta: float = 0.0

    def __call__(self, gate: "torch.Tensor", up: "torch.Tensor") -> "torch.Tensor":
        gate = gate.clamp(max=self.limit)
        up = up.clamp(-self.limit, self.limit)
        return gate * (gate * self.alpha).sigmoid() * (up + self.beta)
