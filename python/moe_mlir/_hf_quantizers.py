"""transformers' quantizers, changed to load the routed experts as the checkpoint has them.

Its own expand the experts of compressed-tensors to floats, and do not load those of GPTQ and AWQ.
"""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.integrations.compressed_tensors import get_experts_scheme
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_awq import AwqQuantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_gptq import GptqHfQuantizer

from moe_mlir import _hf_linears, _hf_schemes
from moe_mlir._engine import Unsupported
from moe_mlir._hf_checkpoint import Contents, Stored
from moe_mlir._hf_experts import check_support, uses_interface
from moe_mlir._hf_quantised import Layout, QuantisedExperts, describe_quantised, make_quantised
from moe_mlir._hf_schemes import IDLE_SUFFIXES, Scheme, SchemeFinder
from moe_mlir._hf_site import Source
from moe_mlir._hf_stacking import Stack, derive_converter, is_stacking, name_parameter
from moe_mlir._library import MoeError

#: By a converter of the model's and the suffix of a part, how that part is stacked.
_Stacks = dict[tuple[Any, str], Stack]


class _Plan(NamedTuple):
    experts: nn.Module
    layout: Layout
    #: On `meta`.
    parameters: dict[str, Tensor]


def _name_matrices(experts: Any) -> dict[str, str]:
    return {"gate_up": "gate_up_proj" if experts.has_gate else "up_proj", "down": "down_proj"}


def _is_float(stored: Stored) -> bool:
    return stored.tensors.keys() <= {"weight", "bias"} and all(
        tensor.is_floating_point() and tensor.itemsize > 1 for tensor in stored.tensors.values()
    )


def _find_part(projections: list[Stored], suffix: str) -> Tensor:
    """The tensor that all have, on `meta`."""
    for name, tensors in projections:
        if suffix not in tensors:
            raise Unsupported(f"the checkpoint has no '{name}.{suffix}'")
        found, first = tensors[suffix], projections[0].tensors[suffix]
        if (found.dtype, found.shape) != (first.dtype, first.shape):
            raise Unsupported(f"'{name}.{suffix}' differs from its like in type or shape")
    return first


def _check_shape(name: str, values: Tensor, scheme: Scheme, shape: tuple[int, ...]) -> None:
    found = list((values.mT if scheme.is_transposed else values).shape)
    if scheme.is_in_words:
        count = 8 if scheme.format.codec == "int4" else 4
        found[1 if scheme.format.packing == "awq" else 2] *= count
    if found != list(shape):
        raise Unsupported(f"the checkpoint gives {name} the shape {found}, and not {list(shape)}")


def _plan_experts(
    name: str, experts: Any, scheme: Scheme, contents: Contents, stacks: _Stacks
) -> _Plan:
    floats, parameters, sources = {}, {}, []
    for ours, theirs in _name_matrices(experts).items():
        shape = getattr(experts, theirs).shape
        floats[ours] = theirs, shape
        projections = contents.projections[f"{name}.{theirs}"]
        converter = contents.converters[f"{name}.{theirs}"]
        count = len(converter.source_patterns)
        if len(projections) != count * shape[0]:
            raise Unsupported(f"the checkpoint does not have the {theirs} of {shape[0]} experts")
        known = IDLE_SUFFIXES.union(part.suffix for part in scheme.parts)
        for stored in projections:
            if unread := stored.tensors.keys() - known:
                raise Unsupported(f"no kernel reads '{stored.name}.{min(unread)}'")
        for part in scheme.parts:
            if part.role is None and not any(part.suffix in p.tensors for p in projections):
                continue
            one = _find_part(projections, part.suffix)
            stack = Stack(part, -1 if scheme.is_transposed else -2, None)
            stack = stacks.setdefault((converter, part.suffix), stack)
            if one.dim() < 2:
                stack.original = one.dtype, one.shape
            attribute = name_parameter(theirs, part.suffix)
            parameters[attribute] = tensor = stack.join(
                [one.new_empty(shape[0], *one.shape)] * count
            )
            if part.role == "":
                _check_shape(theirs, tensor, scheme, shape)
            if part.role is not None:
                is_transposed = scheme.is_transposed and not part.sharing
                sources.append(Source(ours + part.role, 0, attribute, is_transposed))
    if experts.is_transposed or experts.has_bias or not experts.is_concatenated:
        raise Unsupported("transformers has them transposed, interleaved or with biases")
    layout = Layout(type(experts), floats, scheme.format, tuple(sources), scheme.is_in_words)
    try:
        config = describe_quantised(experts, layout)
        check_support(experts, layout.read(parameters), config, "cpu", None)
    except MoeError as error:
        raise Unsupported(str(error)) from None
    return _Plan(experts, layout, parameters)


def _list_experts(model: Any, contents: Contents) -> Iterator[tuple[str, Any, list[Stored]]]:
    """With their projections, of which there are none if the checkpoint has stacked floats."""
    for name, experts in model.named_modules():
        if not uses_interface(experts):
            continue
        matrices = [f"{name}.{theirs}" for theirs in _name_matrices(experts).values()]
        if all(matrix in contents.converters for matrix in matrices):
            yield name, experts, [p for matrix in matrices for p in contents.projections[matrix]]
        elif all(m in contents.tensors and contents.tensors[m].itemsize > 1 for m in matrices):
            yield name, experts, []
        else:
            raise Unsupported(
                f"the checkpoint has neither floats for '{name}', nor tensors for each expert "
                "that transformers can stack"
            )


class _Loader(HfQuantizer, abc.ABC):
    """Comes before the class of transformers' quantizer, which keeps all other modules."""

    #: The quantisation config as it is in the checkpoint. transformers keeps only some keys.
    stored: dict[str, Any]
    #: What a quantised linear module has, and one of floats has not.
    scales: str
    #: Why the experts were left to transformers.
    why_floats: str | None = None
    _converters: list[Any] | None = None
    _pending: tuple[Any, list[str] | None] | None = None

    @abc.abstractmethod
    def _read_config(self) -> SchemeFinder: ...

    def _can_expand(self, model: Any, contents: Contents | None) -> bool:
        """Whether transformers would load the experts as the right floats."""
        return False

    def _refuse(self, why: object) -> MoeError:
        method = self.quantization_config.quant_method.value
        return MoeError(f"moe_mlir cannot load this {method} checkpoint: {why}")

    def _check_others(self, model: Any, contents: Contents) -> None:
        """transformers would load such a module in part, and run it."""
        for name, module in model.named_modules():
            if (stored := contents.modules.get(name)) and not uses_interface(module):
                is_quantised = self.scales in stored.tensors
                if is_quantised != (self.scales in [*module._parameters, *module._buffers]):
                    kinds = ["floats", "quantised"]
                    raise self._refuse(
                        f"it has '{stored.name}' as {kinds[is_quantised]}, but transformers and "
                        f"the method's library would load it as {kinds[not is_quantised]}"
                    )

    def _plan(self, model: Any, contents: Contents, stacks: _Stacks) -> list[_Plan]:
        plans, find_scheme = [], self._read_config()
        for name, experts, projections in _list_experts(model, contents):
            if all(map(_is_float, projections)):
                continue
            if getattr(model.config, "distributed_config", None) is not None:
                raise Unsupported("transformers cannot shard quantised experts")
            if any(map(_is_float, projections)):
                raise Unsupported(f"only some projections of '{name}' are quantised")
            scheme, *others = {find_scheme(stored.name) for stored in projections}
            if others:
                raise Unsupported(
                    f"config_groups gives the projections of '{name}' several schemes"
                )
            plans.append(_plan_experts(name, experts, scheme, contents, stacks))
        return plans

    def _take_experts(self, model: Any, files: list[str] | None, conversions: list[Any]) -> None:
        contents = Contents(model, files, conversions) if files else None
        stacks: _Stacks = {}
        try:
            if contents is None:
                raise Unsupported("its tensors are given as a state_dict, and not in files")
            plans = self._plan(model, contents, stacks)
        except Unsupported as error:
            if not self._can_expand(model, contents):
                raise self._refuse(error) from None
            self.why_floats = str(error)
            return
        self._check_others(model, contents)
        for plan in plans:
            make_quantised(*plan)
        if not plans:
            self.why_floats = "the checkpoint has them so"
        steps = {(c, "weight"): c.operations for c in contents.converters.values()}
        steps |= {key: [stack] for key, stack in stacks.items()}
        self._converters = [derive_converter(*key, steps[key]) for key in steps]

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if key := _hf_schemes.find_refused_key(self.stored):
            raise self._refuse(f"nothing here would apply its {key}")
        super().preprocess_model(model, *args, **kwargs)
        self._pending = model, kwargs["checkpoint_files"]

    def update_weight_conversions(self, conversions: list[Any]) -> list[Any]:
        """The first call is the first to know the names, and comes before anything is loaded."""
        if self._pending is not None:
            (model, files), self._pending = self._pending, None
            self._take_experts(model, files, conversions)
        if self._converters is None:
            return list(super().update_weight_conversions(conversions))
        others = [c for c in conversions if not is_stacking(c)]
        return [*super().update_weight_conversions(others), *self._converters]

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        for module in model.modules():
            if isinstance(module, QuantisedExperts):
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)
        return super().postprocess_model(model, **kwargs)


class CompressedTensorsLoader(_Loader, CompressedTensorsHfQuantizer):
    scales = "weight_scale"

    def _read_config(self) -> SchemeFinder:
        return _hf_schemes.read_compressed_tensors(self.quantization_config)

    def _can_expand(self, model: Any, contents: Contents | None) -> bool:
        if contents is None:
            return True
        config = self.quantization_config.quantization_config
        # It has one scheme for all experts, and reads neither zero points nor an order.
        weights, find_group = get_experts_scheme(config).weights, _hf_schemes.match_groups(config)
        if _hf_schemes.has_exponents(weights):
            return False
        is_fp8 = weights is not None and (weights.type, weights.num_bits) == ("float", 8)
        needed = {"weight" if is_fp8 else "weight_packed", "weight_scale"}
        known = needed | IDLE_SUFFIXES | {"weight_shape", "input_scale"}

        def is_read(stored: Stored) -> bool:
            group = find_group(stored.name)
            is_alike = group is None or group.weights == weights
            return is_alike and needed <= stored.tensors.keys() <= known

        return bool(contents.projections and weights and weights.symmetric) and all(
            all(map(is_read, projections)) or (is_fp8 and all(map(_is_float, projections)))
            for projections in contents.projections.values()
        )

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        result = super().postprocess_model(model, **kwargs)
        _hf_linears.expand_in_next_call(model)
        return result

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        if self._converters is not None:
            _hf_linears.compress_again(model)
        return super().get_state_dict_and_metadata(model)


class _GptqmodelLoader(_Loader):
    scales = "scales"

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        _hf_linears.keep_originals(model)
        return super().postprocess_model(model, **kwargs)

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        # Then only the adapter is saved.
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        return _hf_linears.make_state_dict(model), {}


class GptqLoader(_GptqmodelLoader, GptqHfQuantizer):
    def _read_config(self) -> SchemeFinder:
        return _hf_schemes.read_gptq(self.quantization_config, self.stored)


class AwqLoader(_GptqmodelLoader, AwqQuantizer):
    def _read_config(self) -> SchemeFinder:
        return _hf_schemes.read_awq(self.quantization_config, self.stored)


_LOADERS = {
    CompressedTensorsHfQuantizer: CompressedTensorsLoader,
    GptqHfQuantizer: GptqLoader,
    AwqQuantizer: AwqLoader,
}


def keep_experts_quantised(quantizer: Any, stored: dict[str, Any]) -> None:
    """Leaves a quantizer of another method as it is, and one that is asked for floats."""
    loader = _LOADERS.get(type(quantizer))
    if loader and not getattr(quantizer.quantization_config, "dequantize", False):
        quantizer.__class__ = loader
        quantizer.stored = stored
