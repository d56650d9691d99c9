"""Runs SGLang's wheel for CUDA on any CPU, without its native kernels. Import it before SGLang.

Triton's interpreter runs SGLang's own MoE kernel. torch does the little that is left.
"""

import importlib
import importlib.machinery
import inspect
import os
import sys
import types

import torch

E4M3 = torch.float8_e4m3fn
MODELS = ("qwen3_moe", "glm4_moe")

os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    # A package without models, so that SGLang does not import its hundreds.
    "SGLANG_EXTERNAL_MODEL_PACKAGE": "sgl_kernel",
    # The one in Rust is built for another torch.
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    # No library, so that ranks use gloo alone.
    "SGLANG_NCCL_SO_PATH": os.devnull,
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}


class NativeKernels(types.ModuleType):
    """Its names can be imported, but not called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*arguments, **keywords):
            raise NotImplementedError(f"sgl_kernel.{name}")

        return refuse


def assign_slots(requests, table, starts, ends, slots, width):
    for request, start, end, own in zip(
        requests, starts, ends, slots.split((ends - starts).tolist()), strict=True
    ):
        table[request, start:end] = own


def quantise(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


def quantise_tensor(x, scale):
    return quantise(x, x.float().abs().max()[None] / 448 if scale is None else scale)


def quantise_groups(x, size, least=1e-10):
    groups = x.float().unflatten(-1, (-1, size))
    values, scales = quantise(groups, groups.abs().amax(-1, keepdim=True).clamp(min=least) / 448)
    return values.flatten(-2), scales.squeeze(-1)


def sort_rows(ids, block, experts):
    """Each expert's rows, padded to whole blocks; each block's expert; and the padded count."""
    rows, owners = [], []
    for expert in ids.unique().tolist():
        own = (ids.flatten() == expert).nonzero().flatten().tolist()
        rows += own + [ids.numel()] * (-len(own) % block)
        owners += [expert] * (len(rows) // block - len(owners))
    return tuple(torch.tensor(x, dtype=torch.int32) for x in (rows, owners, [len(rows)]))


def replace_native_kernels():
    kernels = sys.modules["sgl_kernel"] = NativeKernels("sgl_kernel")
    kernels.__path__ = []
    kernels.__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None, is_package=True)
    kernels.assign_req_to_token_pool_cpu = assign_slots
    ops = torch.ops.sgl_kernel
    ops.sgl_per_tensor_quant_fp8_cpu = quantise_tensor
    ops.sgl_per_token_quant_fp8_cpu = lambda x: quantise_groups(x, x.shape[-1])
    ops.sgl_per_token_group_quant_8bit_cpu = quantise_groups


def mend_interpreter():
    """Triton 3.6 takes an array of one element for an index, which numpy 2.4 forbids."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


def adapt_sglang():
    # Each fork would otherwise import these for itself.
    for name in "entrypoints.engine", "function_call.function_call_parser":
        importlib.import_module(f"sglang.srt.{name}")
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.models.registry import ModelRegistry

    for name in MODELS:
        classes = importlib.import_module(f"sglang.srt.models.{name}").EntryClass
        for model in classes if isinstance(classes, list) else [classes]:
            ModelRegistry.models[model.__name__] = model
    # It fuses its shared expert only on a GPU.
    ModelRegistry.models["Glm4MoeForCausalLM"].shared_experts_fusion_disable_reason = lambda *_: (
        None
    )
    fused_moe.moe_align_block_size = sort_rows
    for name in "inplace_fused_experts", "outplace_fused_experts":
        setattr(fused_moe, name, inspect.unwrap(getattr(fused_moe, name)))
    # fp8 is loaded as for a GPU. In float32 nothing else is rounded, so comparisons are tight.
    fp8._is_cpu = False


def choose_methods_of_hopper():
    """Those for Marlin only create and load weights here."""
    from sglang.srt.layers import quantization
    from sglang.srt.layers.quantization import auto_round, marlin_utils, modelopt_quant
    from sglang.srt.layers.quantization.awq import awq
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.gptq import gptq

    methods = quantization.CPU_QUANTIZATION_METHODS
    for name in "modelopt", "modelopt_fp8", "modelopt_fp4", "gptq_marlin", "awq_marlin", "w4afp8":
        methods[name] = quantization.QUANTIZATION_METHODS[name]
    for config in methods.values():
        config.get_supported_act_dtypes = lambda *_: [torch.float16, torch.bfloat16, torch.float32]
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = (
        lambda _, capability, **__: capability <= 90
    )
    auto_round._is_cpu = False
    for module in marlin_utils, gptq, awq:
        module.check_marlin_supported = lambda *_, **__: True
    awq.verify_marlin_supported = lambda *_, **__: None
    modelopt_quant.scaled_fp8_quant = quantise_tensor


# SGLang would otherwise import the kernels of a GPU that it finds.
is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
replace_native_kernels()
mend_interpreter()
adapt_sglang()
choose_methods_of_hopper()
torch.cuda.is_available = is_available
