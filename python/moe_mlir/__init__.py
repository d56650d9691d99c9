"""Compiled Mixture-of-Experts layers, for torch tensors and numpy arrays."""

import typing as _typing

from moe_mlir import _library
from moe_mlir._compiler import Options
from moe_mlir._config import ClampedSwiglu, ExpertsConfig, Format, Routing
from moe_mlir._layer import Layer
from moe_mlir._library import MoeError, Port

__all__ = [
    "ClampedSwiglu",
    "ExpertsConfig",
    "Format",
    "Layer",
    "MoeError",
    "Options",
    "Port",
    "Routing",
]

#: That of the library, which is loaded only when something needs it.
__version__: str

# Type checkers would take any name for an attribute.
if _typing.TYPE_CHECKING:
    from moe_mlir._experts import Experts as Experts
    from moe_mlir._packed import PackedTensors as PackedTensors
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _library.get_version()
        # These need torch, which the rest can do without.
        if name == "Experts":
            from moe_mlir._experts import Experts

            return Experts
        if name == "PackedTensors":
            from moe_mlir._packed import PackedTensors

            return PackedTensors
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
