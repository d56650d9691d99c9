"""Our side of one of vLLM's MoE layers: the compiled experts, and the tensors that they read."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from moe_mlir import _compressing
from moe_mlir._config import ExpertsConfig, Routing
from moe_mlir._engine import Unsupported, check_support
from moe_mlir._experts import PACKED, Experts
from moe_mlir._mirrors import Mirror, Mirrors
from moe_mlir._vllm_formats import find_weights
from moe_mlir._vllm_packing import PARAMETER, PackedWeights
from moe_mlir._vllm_settings import (
    check_compression,
    check_deployment,
    choose_options,
    configure_experts,
    find_routing,
    has_plain_gate,
    read_correction,
    read_gate,
)


class Layer:
    """Made once vLLM has built a layer. Any `Unsupported` comes before it changes anything."""

    def __init__(self, vllm_config: Any, runner: Any) -> None:
        self._vllm_config = vllm_config
        self._runner = runner
        self._layer = layer = runner.routed_experts
        check_deployment(vllm_config, runner)
        self._weights = find_weights(layer)
        self._config = configure_experts(layer, self._weights)
        self._device = torch.device(layer.moe_config.device)
        self._options = choose_options()
        #: Whether we choose the experts, and the layer that gives the logits if we run that too.
        self.routes = False
        self.gate: Any = None
        #: For the log.
        self.description = ""
        #: By the type of the routing weights or logits that they take.
        self._experts: dict[torch.dtype, Experts] = {}
        self._check(self._config, {})
        self._weights.clear(layer)
        self._packed: PackedWeights | None = None
        self._mirrors: Mirrors | None = None
        if self._config.packed:
            self._packed = PackedWeights(layer, self._compile(self._config).packed_shape)

    def _compile(self, config: ExpertsConfig) -> Experts:
        return Experts(self._read(), config, device=self._device, options=self._options)

    def _check(self, config: ExpertsConfig, extra: Mapping[str, Tensor]) -> None:
        check_support(self._read() | dict(extra), config, self._device, self._options)

    def _read(self) -> dict[str, Tensor]:
        """Afresh for every call, as a reload may have replaced any of them."""
        layer = self._layer
        tensors = self._weights.read(layer)
        if (packed := layer._parameters.get(PARAMETER)) is not None:
            tensors["packed"] = packed
        if (expert_map := layer.expert_map) is not None:
            tensors["expert_map"] = expert_map
        if self.routes:
            tensors |= read_correction(self._runner.router)
        if self.gate is not None:
            tensors |= read_gate(self.gate)
        return tensors

    def _read_for_call(self) -> dict[str, Tensor]:
        if self._mirrors is None:
            return self._read()
        self._mirrors.settle()
        return self._read() | self._mirrors.tensors

    def _fuse_router(self, is_dispatched: bool) -> Routing:
        runner = self._runner
        if is_dispatched or runner.moe_config.pcp_size > 1:
            raise Unsupported("tokens are exchanged between ranks")
        routing = find_routing(self._vllm_config, runner.router)
        config = dataclasses.replace(self._config, routing=routing)
        self._check(config, read_correction(runner.router))
        self.routes = True
        if has_plain_gate(self._vllm_config, runner):
            with contextlib.suppress(Unsupported):
                self._check(config, read_gate(runner.gate))
                self.gate = runner.gate
        return routing

    def compile(self, is_dispatched: bool, ids_dtype: torch.dtype) -> None:
        """After the first load, when the model has made its last changes to the router."""
        try:
            config = dataclasses.replace(self._config, routing=self._fuse_router(is_dispatched))
            parts = "experts and routing" if self.gate is None else "experts, routing and gate"
        except Unsupported as reason:
            config = dataclasses.replace(self._config, ids_dtype=ids_dtype)
            parts = f"experts only, as {reason}"
        storage = "packed" if config.packed else "in place"
        dtypes = [torch.float32]
        if self.routes and self.gate is None:
            # Only a call shows which type the model gives its logits.
            dtypes.append(self._layer.moe_config.in_dtype)
        outlines = _compressing.outline(self._read())
        if _compressing.is_candidate(config, self._device, self._options):
            config, storage = self._compress(dataclasses.replace(config, routing_dtype=dtypes[0]))
        invariant = ", batch-invariant" if self._options.batch_invariant else ""
        self.description = f"{self._weights.label}, {storage}{invariant}; {parts}"
        for dtype in dtypes:
            own = dataclasses.replace(config, routing_dtype=dtype)
            self._experts[dtype] = Experts(
                outlines, own, device=self._device, options=self._options
            )

    def _compress(self, config: ExpertsConfig) -> tuple[ExpertsConfig, str]:
        moves = self._layer.moe_config.moe_parallel_config.enable_eplb
        try:
            check_compression(self._vllm_config)
            config, self._mirrors = _compressing.compress(
                self._layer, self._read(), config, self._options, moves_experts=moves
            )
        except Unsupported as reason:
            return config, f"in place, as {reason}"
        return config, "compressed"

    def list_expert_rows(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """What EPLB has to move, from its views of the parameters. Packing has emptied some."""
        if self._mirrors is None or self._experts[torch.float32].config.compact:
            return [rows for rows in parameters if rows.numel()]
        plain = [rows for rows in parameters if not isinstance(rows, Mirror)]
        return [*plain, self._mirrors.tensors[PACKED]]

    def take_weights(self) -> None:
        """After every load."""
        if self._packed is None:
            return
        self._packed.pack(self._experts[torch.float32], self._weights.convert(self._read()))

    def run(
        self, tokens: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None = None
    ) -> Tensor:
        return self._experts[torch.float32](
            tokens, ids, weights, tensors=self._read_for_call(), out=out
        )

    def route_and_run(self, tokens: Tensor, logits: Tensor) -> Tensor:
        if self.gate is not None:
            return self._experts[torch.float32](tokens, tensors=self._read_for_call())
        experts = self._experts.get(logits.dtype) or self._experts[torch.float32]
        return experts(tokens, logits, tensors=self._read_for_call())
