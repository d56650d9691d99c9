"""Forwards on torch tensors."""

import array
import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moe_mlir._arguments import ID_BOUNDS, Outline, check_inputs
from moe_mlir._library import CPU, INSTANCES, MoeError
from moe_mlir._numpy import get_workspace

_WEIGHT_STEPS = 100

_empty_like = torch.empty_like
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_has_torch_function = torch.overrides.has_torch_function_unary
_is_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_watched(*tensors: Tensor, weights: Sequence[Tensor] = (), out: Tensor | None = None) -> bool:
    """Whether a compiler, a mode, a transform or autograd needs to see the op. Otherwise a call
    goes round the dispatcher, which costs as much as the launches."""
    if (
        _is_compiling()
        or _count_dispatch_modes()
        or _is_tracing()
        or _is_transforming()
        or forward_ad._current_level >= 0
    ):
        return True
    for tensor in tensors:
        if (
            type(tensor) is not Tensor
            or _has_torch_function(tensor)
            or (tensor.requires_grad and _is_grad_enabled())
        ):
            return True
    for tensor in weights:
        if (tensor.requires_grad and _is_grad_enabled()) or (
            type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            return True
    return out is not None and is_watched(out)


def _is_writable(out: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether a kernel can store straight into it."""
    first = out.data_ptr()
    if not out.is_contiguous() or out.is_neg() or first % 16:
        return False
    end = first + out.nbytes
    return not any(first < x.data_ptr() + x.nbytes and x.data_ptr() < end for x in inputs)


class Runner:
    """Calls one instance on torch tensors."""

    #: For callers that must not import torch.
    is_watched = staticmethod(is_watched)

    def __init__(self, key: str) -> None:
        self._key = key
        self.instance = instance = INSTANCES[key]
        index = instance.device
        self.device = torch.device("cpu") if index == CPU else torch.device("cuda", index)
        self._is_only_gpu = index != CPU and torch.cuda.device_count() == 1
        self._dtypes = [getattr(torch, port.dtype) for port in instance.inputs]
        self._outputs = [(port.width, getattr(torch, port.dtype)) for port in instance.outputs]
        self._returns_like_tokens = self._outputs == [(instance.inputs[0].width, self._dtypes[0])]
        #: Whether it takes only tokens, and returns only their like.
        self.is_usual = self._returns_like_tokens and len(self._dtypes) == 1
        is_quick = self.is_usual and not instance.splits_tokens
        self._quick_dtype = self._dtypes[0] if is_quick else None
        self._find_sizes = functools.lru_cache(1024)(self._compute_sizes)
        self._count_tokens = functools.lru_cache(1024)(self._check_and_count_tokens)
        self.no_addresses = bytes(8 * len(instance.parameters))
        self._forward_places = [i for i, p in enumerate(instance.parameters) if p.is_in_forward]
        #: The bytes that the layers of this instance have kept for their weights.
        self.weight_sizes = {instance.weight_bytes}
        # An engine may drop the memory that is allocated while it loads its weights.
        self._id_bounds = []
        if torch.int32 in self._dtypes and not instance.parameters:
            self._id_bounds = [torch.tensor(bound, device=self.device) for bound in ID_BOUNDS]

    def allocate_weights(self) -> Tensor:
        """A parameter, as the CUDA graphs of torch.compile would copy any other input."""
        with torch.inference_mode(False):
            memory = torch.empty(self.instance.weight_bytes, dtype=torch.uint8, device=self.device)
            weights = torch.nn.Parameter(memory, requires_grad=False)
        if weights.is_cuda:
            # Its last user may still be running.
            torch.cuda.synchronize(self.device)
        return weights

    def shrink_weights(self, weights: Tensor) -> Tensor:
        """Frees what compression has left unused."""
        # In steps, most layers get one size, and torch.compile need not tell them apart.
        step = -(-weights.nbytes // _WEIGHT_STEPS)
        size = -(-self.instance.count_weight_bytes(weights.data_ptr()) // step) * step
        if size >= weights.nbytes:
            return weights
        with torch.inference_mode(False), contextlib.suppress(torch.OutOfMemoryError):
            weights = torch.nn.Parameter(weights.data[:size].clone(), requires_grad=False)
            self.weight_sizes.add(size)
            # A forward may come on another stream.
            if weights.is_cuda:
                torch.cuda.synchronize(self.device)
        return weights

    def make_outputs(self, tokens: Tensor) -> list[Tensor]:
        return [
            tokens.new_empty((*tokens.shape[:-1], width), dtype=dtype)
            for width, dtype in self._outputs
        ]

    def _compute_sizes(self, shape: torch.Size) -> tuple[int, int] | None:
        """The tokens and the workspace's bytes, if the shape fits."""
        if shape[-1:] != (self.instance.inputs[0].width,):
            return None
        tokens = shape[:-1].numel()
        return tokens, self.instance.find_workspace_bytes(tokens)

    def _launch(self, tokens: int, most: int, weights: int, size: int, *tensors: int) -> None:
        instance = self.instance
        index = instance.device
        if index == CPU:
            instance.forward_on_cpu(tokens, most, weights, get_workspace, size, *tensors)
            return
        # The caching allocator gives every layer on a stream the same block, and knows of CUDA
        # graphs. These are the steps of torch.cuda.caching_allocator_alloc, at less cost.
        native = torch._C
        stream = native._cuda_getCurrentRawStream(index)
        if self._is_only_gpu or native._cuda_getDevice() == index:
            workspace = native._cuda_cudaCachingAllocator_raw_alloc(size or 1, stream)
        else:
            workspace = torch.cuda.caching_allocator_alloc(size or 1, index, stream)
        try:
            instance.forward(stream, tokens, most, weights, workspace, size, *tensors)
        finally:
            native._cuda_cudaCachingAllocator_raw_delete(workspace)

    def try_usual(self, x: Tensor, weights: int) -> Tensor | None:
        """Runs packed tokens that are the only input, and whose result is like them, in the
        fewest steps. Gives None for anything else. Nothing that watches `x` sees it."""
        if (
            x.dtype is not self._quick_dtype
            or x.device != self.device
            or not x.is_contiguous()
            or x.is_neg()
            or (address := x.data_ptr()) % 16
            or not (sizes := self._find_sizes(x.shape))
        ):
            return None
        tokens, size = sizes
        output = _empty_like(x)
        self._launch(tokens, tokens, weights, size, address, output.data_ptr())
        return output

    def _check_and_count_tokens(self, *inputs: tuple[torch.Size, torch.dtype, torch.device]) -> int:
        ports = self.instance.inputs
        check_inputs(ports, [Outline(shape, dtype) for shape, dtype, _ in inputs])
        for port, (_, _, device) in zip(ports, inputs, strict=True):
            if device != self.device:
                raise ValueError(f"expected '{port.name}' on {self.device}, found {device}")
        return int(inputs[0][0][:-1].numel())

    def _convert(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.is_neg():
            tensor = tensor.resolve_neg()
        if dtype is not torch.int32 or tensor.itemsize < 8:
            return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        # With tensors as its bounds, `clamp` also converts and packs, all in one kernel.
        signed = tensor if tensor.dtype is torch.int64 else tensor.view(torch.int64)
        if not self._id_bounds:
            return signed.clamp(*ID_BOUNDS).to(dtype, memory_format=torch.contiguous_format)
        narrow = _empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
        return torch.clamp(signed, *self._id_bounds, out=narrow)

    def _run(
        self,
        inputs: Sequence[Tensor],
        weights: int,
        group_tokens: int | None,
        outputs: list[Tensor] | None = None,
    ) -> list[Tensor]:
        instance, prepared, addresses = self.instance, [], []
        tokens = self._count_tokens(*[(x.shape, x.dtype, x.device) for x in inputs])
        for index, x in enumerate(inputs):
            dtype = self._dtypes[index]
            if (
                x.dtype is not dtype
                or not x.is_contiguous()
                or x.is_neg()
                or (address := x.data_ptr()) % 16
            ):
                x = self._convert(x, dtype)
                address = x.data_ptr()
            prepared.append(x)
            addresses.append(address)
        x = prepared[0]
        if outputs is None:
            outputs = [_empty_like(x)] if self._returns_like_tokens else self.make_outputs(x)
        for output in outputs:
            addresses.append(output.data_ptr())
        most = instance.find_group_tokens(tokens, group_tokens)
        size = instance.find_workspace_bytes(most)
        self._launch(tokens, most, weights, size, *addresses)
        return outputs

    def run(
        self, inputs: Sequence[Tensor], weights: Tensor, group_tokens: int | None
    ) -> list[Tensor]:
        return self._run(inputs, weights.data_ptr(), group_tokens)

    def check_output(self, out: Tensor, shape: Sequence[int]) -> None:
        dtype = self._outputs[0][1]
        if out.dtype is not dtype or out.shape != shape or out.device != self.device:
            raise ValueError(
                f"expected 'out' to be {dtype} {list(shape)} on {self.device}, found {out.dtype} "
                f"{list(out.shape)} on {out.device}"
            )

    def run_in_place(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        """`weights` are the parameters of a forward, which have been checked."""
        addresses = array.array("Q", self.no_addresses)
        for place, tensor in zip(self._forward_places, weights, strict=True):
            if tensor.is_neg():
                raise TypeError("expected weights whose memory is their value; resolve their sign")
            addresses[place] = tensor.data_ptr()
        return self.run_at(inputs, addresses, None)

    def run_at(
        self, inputs: Sequence[Tensor], addresses: "array.array[int]", out: Tensor | None
    ) -> Tensor:
        table = addresses.buffer_info()[0]
        if out is None and len(inputs) == 1:
            output = self.try_usual(inputs[0], table)
            if output is not None:
                return output
        if out is None or not inputs:
            return self._run(inputs, table, None)[0]
        self.check_output(out, (*inputs[0].shape[:-1], self._outputs[0][0]))
        if _is_writable(out, inputs):
            return self._run(inputs, table, None, [out])[0]
        return out.copy_(self._run(inputs, table, None)[0])

    def move_weights(self, addresses: "array.array[int]", unpacks: bool) -> None:
        index = self.instance.device
        stream = 0 if index == CPU else torch._C._cuda_getCurrentRawStream(index)
        self.instance.move_weights(stream, addresses.buffer_info()[0], unpacks)

    def call(
        self, inputs: Sequence[Tensor], weights: Tensor, group_tokens: int | None
    ) -> list[Tensor]:
        if not is_watched(*inputs):
            return self.run(inputs, weights, group_tokens)
        for tensor in inputs:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    "expected the inputs to be all numpy arrays, or all torch tensors, "
                    f"found {type(tensor).__name__}"
                )
        return self.call_op(inputs, weights, group_tokens)

    def call_op(
        self, inputs: Sequence[Tensor], weights: Tensor, group_tokens: int | None
    ) -> list[Tensor]:
        if self.is_usual and len(inputs) == 1 and group_tokens is None:
            return [torch.ops.moe_mlir.forward.usual(inputs[0], weights, self._key)]
        return list(
            torch.ops.moe_mlir.forward.default(list(inputs), weights, self._key, group_tokens)
        )


@functools.cache
def find_runner(key: str) -> Runner:
    if key not in INSTANCES:
        raise MoeError(f"this process has made no layer with the key '{key}'")
    return Runner(key)
