"""Lets vLLM's wheel for CUDA run on a CPU. Tests register it as two further plug-ins.

torch stands in for the native ops. Layers are built as for a Hopper GPU: with its routers, and
with the parameters and the padding that its kernels would get.
"""

import gc
import importlib
import itertools
import os
import types

ENTRY_POINTS = {
    "vllm.platform_plugins": {"cpu_for_tests": "vllm_on_cpu:name_platform"},
    "vllm.general_plugins": {"cpu_for_tests": "vllm_on_cpu:install"},
}
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # torch.compile then traces, and generates no code.
    "VLLM_CPU_CI_ENV": "1",
}
MOE = "vllm.model_executor.layers.fused_moe"
QUANTISATION = "vllm.model_executor.layers.quantization"
COMPRESSED = f"{QUANTISATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"


def name_platform():
    return "vllm.platforms.cpu.CpuPlatform"


def is_old():
    import vllm

    return vllm.__version__.startswith("0.26.")


def replace(module, **attributes):
    for name, value in attributes.items():
        setattr(importlib.import_module(module), name, value)


def fill_slots(starts, positions, table, slots, block_size):
    for sequence, (first, end) in enumerate(itertools.pairwise(starts)):
        places = positions[first:end]
        slots[first:end] = table[sequence, places // block_size] * block_size + places % block_size


def store_keys(key, value, key_cache, value_cache, slots, *_, **__):
    rows = (slots >= 0).nonzero()[:, 0]
    size = key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[rows] // size, :, slots[rows] % size] = new[rows]


def attend(*, query, key_cache, value_cache, output, block_table, s_aux, **batch):
    """The tests' sequences are shorter than any sliding window."""
    import torch

    starts, heads = batch["query_start_loc"].tolist(), query.shape[1]
    for sequence, length in enumerate(batch["seq_lens"].tolist()):
        rows = slice(starts[sequence], starts[sequence + 1])
        blocks = block_table[sequence, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        keys, values = (x.repeat_interleave(heads // len(x), 0) for x in (keys, values))
        scores = batch["scale"] * query[rows].transpose(0, 1).float() @ keys.mT
        is_future = torch.ones(scores.shape[1:]).triu(length - scores.shape[1] + 1).bool()
        scores = scores.masked_fill(is_future, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float()[:, None, None])
        output[rows] = ((scores - total).exp() @ values).transpose(0, 1)


def make_top_k(score):
    def choose(weights, ids, _, logits, renormalize=False, bias=None, scale=1.0, is_padding=None):
        scores = score(logits.float())
        ids.copy_((scores if bias is None else scores + bias).topk(ids.shape[1]).indices)
        weights.copy_(scores.gather(1, ids.long()))
        weights *= scale / weights.sum(1, keepdim=True) if renormalize else scale

    return choose


def replace_ops():
    import torch
    from triton.runtime import interpreter
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    if is_old():
        # Its Triton kernels fail in the interpreter.
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        for module in "vllm.triton_utils", "vllm.v1.sample.ops.topk_topp_sampler":
            replace(module, HAS_TRITON=False)
    # Its matrix products would take a minute in the interpreter.
    invariance = f"vllm.model_executor.{'layers' if is_old() else 'determinism'}.batch_invariant"
    replace(invariance, init_batch_invariance=lambda: None)
    CPUAttentionBackend.supports_batch_invariance = staticmethod(lambda: True)
    # Constructors look these up. With `custom_ops` off, nothing calls them.
    for name in "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "relu_squared":
        setattr(torch.ops._C, name, None)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = fill_slots
    replace(
        "vllm._custom_ops" if is_old() else "vllm._cpu_ops",
        cpu_attn_get_scheduler_metadata=lambda **_: None,
        cpu_attn_reshape_and_cache=store_keys,
        cpu_attention_with_kv_cache=attend,
    )
    replace(
        "vllm._custom_ops",
        topk_softmax=make_top_k(lambda logits: logits.softmax(-1)),
        topk_sigmoid=make_top_k(torch.sigmoid),
    )
    # Triton's interpreter takes an array of one element for an index, which numpy now refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


def make_stock_kernel():
    """What a layer runs on if the plug-in leaves it to vLLM: floats, with SiLU."""
    import torch
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    class TorchExperts(TritonExperts):
        def apply(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
            output.zero_()
            for expert in range(len(w1)):
                gate, up = (hidden_states @ w1[expert].T).chunk(2, -1)
                weights = (topk_weights * (topk_ids == expert)).sum(1, keepdim=True)
                output += weights * ((torch.nn.functional.silu(gate) * up) @ w2[expert].T)

    return TorchExperts


def choose_kernels():
    from vllm.config import get_current_vllm_config

    kernel = make_stock_kernel()

    def choose(oracle, backends, backend):
        known = getattr(importlib.import_module(f"{MOE}.oracle.{oracle}"), backends)

        def select(*_, **__):
            asked = get_current_vllm_config().kernel_config.moe_backend
            return known[backend if asked == "auto" else asked.upper()], kernel

        return select

    floats = choose("unquantized", "UnquantizedMoeBackend", "TRITON")
    replace(f"{MOE}.unquantized_fused_moe_method", select_unquantized_moe_backend=floats)
    modelopt, fp8 = f"{QUANTISATION}.modelopt", choose("fp8", "Fp8MoeBackend", "TRITON")
    for module in f"{QUANTISATION}.fp8", f"{COMPRESSED}_w8a8_fp8", modelopt:
        replace(module, select_fp8_moe_backend=fp8)
    for module in f"{COMPRESSED}_w8a8_mxfp8", modelopt:
        replace(module, select_mxfp8_moe_backend=choose("fp8", "Fp8MoeBackend", "MARLIN"))
    for module in f"{COMPRESSED}_w4a4_nvfp4", modelopt:
        replace(module, select_nvfp4_moe_backend=choose("nvfp4", "NvFp4MoeBackend", "MARLIN"))
    w4a8 = choose("w4a8", "W4A8MoeBackend", "CUTLASS")
    replace(f"{COMPRESSED}_w4a8_fp8", select_w4a8_moe_backend=w4a8)
    int8 = choose("int8", "Int8MoeBackend", "TRITON")
    replace(f"{COMPRESSED}_w8a8_int8", select_int8_moe_backend=int8)
    mxfp4 = choose("mxfp4", "Mxfp4MoeBackend", "MARLIN")
    replace(
        f"{QUANTISATION}.mxfp4",
        select_mxfp4_moe_backend=mxfp4,
        select_deepseek_v4_mxfp4_moe_backend=mxfp4,
    )
    for module in (
        f"{QUANTISATION}.auto_gptq",
        f"{QUANTISATION}.auto_awq",
        f"{QUANTISATION}.moe_wna16",
        f"{COMPRESSED}_wna16_marlin" if is_old() else f"{COMPRESSED}_wna16",
    ):
        replace(
            module,
            select_wna16_moe_backend=choose("int_wna16", "WNA16MoEBackend", "MARLIN"),
            marlin_make_workspace_new=lambda *_: None,
        )


def hide_the_cpu():
    """From the code that chooses routers and quantisation methods."""
    not_a_cpu = types.SimpleNamespace(is_cpu=lambda: False, is_xpu=lambda: False)
    auto_round = f"{QUANTISATION}.inc.schemes.inc_wna16_{'scheme' if is_old() else 'moe'}"
    for module in f"{MOE}.router.router_factory", auto_round:
        replace(module, current_platform=not_a_cpu)
    if is_old():
        module = importlib.import_module(f"{QUANTISATION}.compressed_tensors.compressed_tensors")
        config = module.CompressedTensorsConfig
        config._is_fp8_w4a8_sm90 = staticmethod(config._is_fp8_w4a8)


def allow_float32():
    """In float32 nothing rounds activations, so results can be compared closely."""
    import torch

    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    for module, name in (
        ("fp8", "Fp8Config"),
        ("mxfp4", "Mxfp4Config"),
        ("auto_gptq", "AutoGPTQConfig"),
        ("auto_awq", "AutoAWQConfig"),
        ("moe_wna16", "MoeWNA16Config"),
        ("modelopt", "ModelOptNvFp4Config"),
        ("modelopt", "ModelOptMixedPrecisionConfig"),
        ("inc.inc", "INCConfig"),
    ):
        config = getattr(importlib.import_module(f"{QUANTISATION}.{module}"), name)
        config.get_supported_act_dtypes = staticmethod(lambda: dtypes)
        config.get_min_capability = staticmethod(lambda: -1)


def adapt_workers():
    import torch
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker import cpu_worker, workspace

    configure, start = CpuPlatform.check_and_update_config, cpu_worker.CPUWorker.init_device

    def configure_for_tests(config):
        configure(config)
        config.compilation_config.custom_ops[:] = ["none"]
        config.kernel_config.enable_jit_warmup = False
        # A new interpreter takes 20 seconds to import vLLM.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    def start_with_workspace(worker):
        start(worker)
        workspace.init_workspace_manager(torch.device("cpu"))

    CpuPlatform.check_and_update_config = staticmethod(configure_for_tests)
    CpuPlatform.simple_compile_backend = "eager"
    cpu_worker.CPUWorker.init_device = start_with_workspace
    replace("vllm.model_executor.models.registry", _run_in_subprocess=lambda inspect: inspect())
    # vLLM's collections would take most of the time of a tiny engine.
    gc.collect = lambda *_: 0


def gather_unevenly(communicator, tensors, dim=0, sizes=None):
    import torch

    if not isinstance(tensors, torch.Tensor):
        return [gather_unevenly(communicator, tensor) for tensor in tensors]
    parts = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, tensors, communicator.cpu_group)
    return torch.cat(parts)


def reduce_and_scatter_unevenly(communicator, tensor, dim=0, sizes=None):
    return communicator.all_reduce(tensor.clone()).split(sizes)[communicator.rank_in_group]


def choose_replicas(topk_ids, expert_load_view, logical_to_physical_map, **state):
    """For EPLB. Tokens take an expert's replicas in turn."""
    import torch

    ids = topk_ids.long()
    replicas = torch.arange(len(ids))[:, None] % state["logical_replica_count"][ids]
    slots = logical_to_physical_map[ids, replicas]
    expert_load_view += slots.flatten().bincount(minlength=len(expert_load_view))
    return slots.to(topk_ids.dtype)


def connect_ranks():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.platforms.cpu import CpuPlatform

    CpuCommunicator.all_gatherv = gather_unevenly
    CpuCommunicator.reduce_scatterv = reduce_and_scatter_unevenly
    CpuPlatform.supports_eplb = staticmethod(lambda: True)
    if not is_old():
        from vllm.v1.worker.cpu import shm

        shm._EventPlaceholder.elapsed_time = lambda *_: 0.0
    replace(f"{MOE}.router.base_router", eplb_map_to_physical_and_record=choose_replicas)


def install():
    connect_ranks()
    adapt_workers()
    replace_ops()
    choose_kernels()
    hide_the_cpu()
    allow_float32()
