"""Loads FlashInfer's two kernels for Hopper from the fetched files, without the rest of it."""

import importlib
import sys
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from bench import fetch

_GATE_UP = "sm90_contiguous_gather_grouped_gemm_act_fusion"
_DOWN = "sm90_contiguous_grouped_gemm_finalize_fusion"


def _register(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)


@cache
def load() -> SimpleNamespace:
    # An installed FlashInfer would take precedence over a folder without an `__init__.py`.
    _register("flashinfer", __path__=[str(fetch.FLASHINFER.folder / "flashinfer")])
    # These would import its C++ builds. What is None serves only functions that we do not call.
    _register("flashinfer.api_logging", flashinfer_api=lambda function: function)
    _register("flashinfer.jit.moe_utils", gen_moe_utils_module=None)
    _register(
        "flashinfer.utils",
        check_shape_dtype_device=None,
        get_compute_capability=torch.cuda.get_device_capability,
    )
    gate_up, down = (
        importlib.import_module(f"flashinfer.fused_moe.cute_dsl.{name}")
        for name in (_GATE_UP, _DOWN)
    )
    return SimpleNamespace(
        interleave=gate_up.interleave_up_gate_sm90,
        gate_up=getattr(gate_up, _GATE_UP),
        down=getattr(down, _DOWN),
    )
