"""The op `moe_mlir::forward`. `torch.library.custom_op` would double the cost of a call."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from moe_mlir._arguments import check_inputs
from moe_mlir._library import MoeError
from moe_mlir._torch import Runner, find_runner, is_watched

__all__ = ["find_runner"]

_library = torch.library.Library("moe_mlir", "DEF")
_library.define(
    "forward(Tensor[] inputs, Tensor weights, str key, SymInt? group_tokens) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
# Lists cost the dispatcher more than half as much again.
_library.define(
    "forward.usual(Tensor tokens, Tensor weights, str key) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.define(
    "forward.in_place(Tensor[] inputs, Tensor[] weights, str key) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
)
# torch.compile traces the backward pass even if nothing runs it, so the refusal is an op too.
_library.define("backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")


def _find_runner_for(weights: Tensor, key: str) -> Runner:
    runner = find_runner(key)
    is_whole = weights.nbytes in runner.weight_sizes and weights.is_contiguous()
    if weights.device != runner.device or not is_whole:
        sizes = " or ".join(map(str, sorted(runner.weight_sizes)))
        raise ValueError(
            f"expected {sizes} bytes of packed weights on {runner.device}, "
            f"found {weights.nbytes} on {weights.device}"
        )
    return runner


def _forward(
    inputs: list[Tensor], weights: Tensor, key: str, group_tokens: int | None
) -> list[Tensor]:
    return _find_runner_for(weights, key).run(inputs, weights, group_tokens)


def _forward_usual(tokens: Tensor, weights: Tensor, key: str) -> Tensor:
    runner = _find_runner_for(weights, key)
    output = runner.try_usual(tokens, weights.data_ptr())
    return runner.run([tokens], weights, None)[0] if output is None else output


def _forward_in_place(inputs: list[Tensor], weights: list[Tensor], key: str) -> Tensor:
    runner = find_runner(key)
    wanted = [parameter for parameter in runner.instance.parameters if parameter.is_in_forward]
    for parameter, tensor in zip(wanted, weights, strict=True):
        sizes = zip(parameter.shape, parameter.strides, tensor.stride(), strict=False)
        if (
            tensor.device != runner.device
            or tensor.shape != parameter.shape
            or tensor.itemsize != getattr(torch, parameter.dtype).itemsize
            or any(size > 1 and own != other for size, own, other in sizes)
        ):
            raise ValueError(f"'{parameter.name}' is not like the tensor that was compiled for")
    return runner.run_in_place(inputs, weights)


def _describe_in_place(inputs: list[Tensor], weights: list[Tensor], key: str) -> Tensor:
    return _describe_forward(inputs, inputs[0], key, None)[0]


def _describe_forward(
    inputs: list[Tensor], weights: Tensor, key: str, group_tokens: int | None
) -> list[Tensor]:
    runner = find_runner(key)
    check_inputs(runner.instance.inputs, inputs)
    return runner.make_outputs(inputs[0])


def _describe_usual(tokens: Tensor, weights: Tensor, key: str) -> Tensor:
    return _describe_forward([tokens], weights, key, None)[0]


def _backward(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise MoeError(
        "moe_mlir computes no gradients: its layers are for inference. Detach the layer's "
        "inputs, or train with another implementation"
    )


def _describe_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Callable[..., list[Tensor]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(call(*tensors))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        raise MoeError(
            "moe_mlir computes no derivatives, and an input has a tangent. Detach the layer's "
            "inputs, or use another implementation"
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            torch.ops.moe_mlir.backward(gradients[0], *kind) if is_wanted else None
            for kind, is_wanted in zip(ctx.kinds, ctx.needs_input_grad[1:], strict=True)
        )


def _forward_with_autograd(
    inputs: list[Tensor], weights: Tensor, key: str, group_tokens: int | None
) -> list[Tensor]:
    """Compiled code comes through here, and is spared a second way through the dispatcher."""
    if not is_watched(*inputs) and not any(tensor.is_meta for tensor in inputs):
        return _forward(inputs, weights, key, group_tokens)
    call = find_runner(key).call_op
    return list(_WithoutGradient.apply(lambda *x: call(x, weights, group_tokens), *inputs))


def _forward_in_place_with_autograd(
    inputs: list[Tensor], weights: list[Tensor], key: str
) -> Tensor:
    if not is_watched(*inputs, weights=weights) and not inputs[0].is_meta:
        return _forward_in_place(inputs, weights, key)
    count = len(inputs)

    def call(*tensors: Tensor) -> list[Tensor]:
        return [torch.ops.moe_mlir.forward.in_place(tensors[:count], tensors[count:], key)]

    return _WithoutGradient.apply(call, *inputs, *weights)[0]


def _forward_usual_with_autograd(tokens: Tensor, weights: Tensor, key: str) -> Tensor:
    if is_watched(tokens) or tokens.is_meta:
        return _forward_with_autograd([tokens], weights, key, None)[0]
    return _forward_usual(tokens, weights, key)


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("forward", _forward_with_autograd, "Autograd")
_library.impl("forward.usual", _forward_usual, "CompositeExplicitAutograd")
_library.impl("forward.usual", _forward_usual_with_autograd, "Autograd")
_library.impl("forward.in_place", _forward_in_place, "CompositeExplicitAutograd")
_library.impl("forward.in_place", _forward_in_place_with_autograd, "Autograd")
# The op resolves a negative bit itself. Inductor loses the sign in the copy that torch would add.
_library.impl("forward", torch.library.fallthrough_kernel, "Negative")
_library.impl("forward.usual", torch.library.fallthrough_kernel, "Negative")
_library.impl("forward.in_place", torch.library.fallthrough_kernel, "Negative")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("moe_mlir::forward", _describe_forward, lib=_library)
torch.library.register_fake("moe_mlir::forward.usual", _describe_usual, lib=_library)
torch.library.register_fake("moe_mlir::forward.in_place", _describe_in_place, lib=_library)
torch.library.register_fake("moe_mlir::backward", _describe_backward, lib=_library)
