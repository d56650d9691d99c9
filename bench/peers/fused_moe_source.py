"""Loads vLLM's kernel, its launcher and its own choices from the fetched files, without vLLM."""

import ast
import functools
import json
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from bench.fetch import VLLM
from bench.suites import Shape

_FUNCTIONS = {
    "utils.py": ("enable_swap_ab",),
    "fused_moe.py": (
        "write_zeros_to_output",
        "fused_moe_kernel",
        "invoke_fused_moe_triton_kernel",
        "get_default_config",
    ),
}
_HOPPER = SimpleNamespace(is_rocm=lambda: False, is_device_capability=lambda wanted: wanted == 90)


@functools.cache
def load() -> SimpleNamespace:
    scope: dict[str, Any] = {
        "__name__": "vllm_fused_moe",
        "Any": Any,
        "functools": functools,
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "current_platform": _HOPPER,
    }
    for file, names in _FUNCTIONS.items():
        module = ast.parse((VLLM.folder / file).read_bytes())
        module.body = [
            node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in names
        ]
        exec(compile(module, VLLM.folder / file, "exec"), scope)
    # Triton would compile again for token counts of another divisibility, to no gain.
    scope["fused_moe_kernel"] = triton.jit(
        scope["fused_moe_kernel"].fn, do_not_specialize=["EM", "num_valid_tokens"]
    )
    return SimpleNamespace(**scope)


def find_own_configs(shape: Shape, tokens: int, block: list[int] | None) -> list[dict[str, int]]:
    """Those of vLLM's tuning files for any Hopper GPU, and its default. `block` is that of fp8."""
    dtype = "fp8_w8a8" if block else None
    wanted = f"dtype={dtype},block_shape=[{block[0]},{block[1]}]" if block else ""
    configs = []
    for path in sorted(VLLM.folder.glob(f"configs/E={shape.experts},N={shape.width},*.json")):
        # What follows the sizes and the device.
        if ",".join(path.stem.split(",")[3:]) != wanted:
            continue
        entries = json.loads(path.read_bytes())
        tuned = {int(key): config for key, config in entries.items() if key.isdecimal()}
        configs.append(tuned[min(tuned, key=lambda count: abs(count - tokens))])
    sizes = shape.experts, shape.width, shape.hidden, shape.top_k
    return [*configs, load().get_default_config(tokens, *sizes, dtype, block)]
