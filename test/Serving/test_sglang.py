"""The plug-in in SGLang's real engine, and in its layers beside its own Triton kernel."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from checkpoints import EXPERTS, FORMATS, HIDDEN, LAYERS, WIDTH, Checkpoint
from comparisons import NEW_TOKENS, check_generations, draw_prompts, load_reference

pytestmark = pytest.mark.xdist_group("sglang")

OURS = "moe_mlir runs model.layers.{0-1}.mlp.experts"
FP8 = {name: FORMATS[name][1]([]) for name in FORMATS if name.startswith("fp8")}
GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}


@pytest.fixture(scope="module")
def worker(make_environment, tmp_path_factory):
    plugins = {"sglang.srt.plugins": {"calls": "sglang_engine_jobs:note_calls"}}
    environment = make_environment("sglang-1.0", plugins)
    environment["SGLANG_CACHE_DIR"] = str(tmp_path_factory.mktemp("sglang"))
    command = [sys.executable, Path(__file__).with_name("sglang_worker.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        yield process


@pytest.fixture
def run(worker, tmp_path):
    """Returns the result of a job, and its log."""

    def run(job, **keywords):
        torch.save((job, keywords), tmp_path / "request")
        print(tmp_path, file=worker.stdin, flush=True)
        assert "done\n" in iter(worker.stdout.readline, ""), "SGLang could not be imported"
        log = (tmp_path / "log").read_text()
        assert (tmp_path / "result").exists(), log
        return torch.load(tmp_path / "result"), log

    return run


@pytest.fixture
def serve(run, write_checkpoint):
    """Checks the engine against transformers. Returns the top k and the shape of `down` for each
    layer of each rank that our kernels ran, and the log."""

    def serve(*checkpoints, environment=None, **arguments):
        folders, prompts = list(map(write_checkpoint, checkpoints)), draw_prompts()
        (generations, layers), log = run(
            "generate",
            models=[str(folder / "model") for folder in folders],
            prompts=prompts,
            new_tokens=NEW_TOKENS,
            environment=environment or {},
            **arguments,
        )
        for folder, own in zip(folders, generations, strict=True):
            check_generations(load_reference(folder), prompts, own)
        return layers, log

    return serve


def test_is_inert_without_the_switch(serve):
    layers, log = serve(Checkpoint(), environment={"MOE_MLIR_ENABLE": ""})
    assert layers == []
    assert "moe_mlir runs" not in log
    assert "moe_mlir leaves" not in log


def test_engine_serves_and_takes_new_weights(serve):
    """Its processes are spawned here, as in production, and each finds the plug-in for itself."""
    layers, log = serve(Checkpoint(), Checkpoint(seed=1), forks=False)
    assert layers == [(2, EXPERTS, HIDDEN, WIDTH)] * LAYERS
    assert log.count(f"{OURS}: float32, in place") == 1
    assert "moe_mlir leaves" not in log


@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel"])
def test_engine_serves_fp8(serve, format):
    layers, log = serve(Checkpoint(format=format), Checkpoint(format=format, seed=1))
    assert layers == [(2, EXPERTS, HIDDEN, WIDTH)] * LAYERS
    assert f"{OURS}: e4m3, in place" in log


def test_engine_serves_nvfp4_on_two_ranks(serve):
    layers, log = serve(Checkpoint(format="nvfp4"), moe_runner_backend="marlin", tp_size=2)
    assert len(layers) == LAYERS * 2
    assert f"{OURS}: NVFP4, packed" in log


@pytest.mark.parametrize(
    ("format", "label", "loads", "arguments"),
    [
        ("ct-nvfp4", "NVFP4", 2, {}),
        ("auto-round", "GPTQ", 1, {}),
        ("auto-round-zeros", "GPTQ", 1, {"tp_size": 2}),
        ("w4a16-reordered", "W4A16", 1, {"tp_size": 2}),
        ("w4-fp8", "int4 with fp8 activations", 1, {"tp_size": 2, "ep_size": 2}),
    ],
)
def test_engine_serves_packed_weights(serve, format, label, loads, arguments):
    checkpoints = [Checkpoint(format=format, seed=seed) for seed in range(loads)]
    layers, log = serve(*checkpoints, **arguments)
    assert len(layers) == LAYERS * arguments.get("tp_size", 1)
    assert f"{OURS}: {label}, packed" in log


@pytest.mark.parametrize("shared", [0, 1], ids=["apart", "fused"])
def test_engine_scales_once_beside_a_shared_expert(serve, shared):
    layers, _ = serve(Checkpoint("glm4_moe"), disable_shared_experts_fusion=not shared)
    assert layers == [(3 + shared, EXPERTS + shared, HIDDEN, WIDTH)] * LAYERS


@pytest.mark.parametrize("format", [None, "fp8-block"])
@pytest.mark.parametrize("ep", [1, 2], ids=["tp", "ep"])
def test_engine_serves_on_two_ranks(serve, ep, format):
    layers, log = serve(Checkpoint(format=format), tp_size=2, ep_size=ep)
    assert layers == [(2, EXPERTS // ep, HIDDEN, WIDTH * ep // 2)] * LAYERS * 2
    assert log.count(OURS) == 1


def assert_close(output, expected, is_fp8=False, median=1e-2):
    """Rounding a GEMM's result to float16 now and then changes a rounding to fp8.
    Any other rule for the activations would cost every token 3% or more."""
    assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
    output, expected = output.float().flatten(1), expected.float().flatten(1)
    errors = (output - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < median
    assert errors.max() < (6e-2 if is_fp8 else 2e-3)


FORMULAS = {
    "scaled": {"routed_scaling_factor": 2.5, "inplace": True},
    "weight-on-input": {"apply_router_weight_on_input": True, "routed_scaling_factor": 2.5},
    "uncombined": {"no_combine": True, "routed_scaling_factor": 2.5},
    "uncombined-weighted": {"no_combine": True, "keeps_weights": True},
    "uncombined-weight-on-input": {"no_combine": True, "apply_router_weight_on_input": True},
    "interleaved-at-load": {"interleaves": True},
    "gpt-oss": GPT_OSS | {"with_bias": True},
    "minimax": GPT_OSS | {"gate_up_interleaved": False, "gemm1_beta": 1.0},
    "limit-after-silu": {"gemm1_clamp_limit": 1.5},
    "limit-before-silu": {"swiglu_limit": 10},
    "situ": {"activation": "situ"},
    "situ-limits": {"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 3.0},
    "silu-rounded": {"activation": "silu_rounded"},
    "gelu": {"activation": "gelu"},
    "gelu-tanh": {"activation": "gelu_tanh"},
    "ungated-silu": {"is_gated": False},
    "ungated-relu2": {"is_gated": False, "activation": "relu2"},
    "ungated-relu2-limit": {"is_gated": False, "activation": "relu2", "gemm1_clamp_limit": 3.0},
}
FP8_LAYERS = {
    "block": {"quantization": FP8["fp8-block"]},
    "block-gpt-oss": {"quantization": FP8["fp8-block"]} | FORMULAS["gpt-oss"],
    "channel": {"quantization": {"quant_method": "w8a8_fp8"}},
    "static": {"quantization": FP8["fp8-static"]},
    "tensor": {"quantization": FP8["fp8-tensor"]},
    "modelopt": {"quantization": {"quant_method": "modelopt_fp8", "quant_algo": "FP8"}},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("name", FORMULAS)
def test_layer_has_the_formula_of_triton(run, device, name):
    outputs, _ = run("compare", device=device, **FORMULAS[name])
    assert_close(*outputs)


@pytest.mark.parametrize("name", FP8_LAYERS)
def test_layer_reads_fp8_as_triton_does(run, device, name):
    outputs, _ = run("compare", device=device, **FP8_LAYERS[name])
    # Hopper's tensor cores keep fewer bits of an fp8 sum than a CPU does.
    assert_close(*outputs, is_fp8=True, median=2e-3 if device == "cpu" else 1e-2)


@pytest.mark.parametrize(
    ("format", "label", "is_updated"),
    [
        ("nvfp4", "NVFP4", True),
        ("ct-nvfp4", "NVFP4", True),
        ("ct-mxfp4", "MXFP4", False),
        ("w8a16", "W8A16", True),
        ("w4a16", "W4A16", False),
        ("gptq-int8", "GPTQ", False),
        ("gptq-reordered", "GPTQ", True),
        ("w4a16-reordered", "W4A16", False),
        ("awq", "AWQ", True),
        ("auto-round-zeros", "GPTQ", True),
    ],
)
def test_layer_takes_the_place_of_marlin(run, device, format, label, is_updated):
    outputs, log = run("compare_packed", device=device, format=format, is_updated=is_updated)
    assert_close(*outputs)
    assert f"moe_mlir runs experts: {label}, packed" in log


@pytest.mark.parametrize(("format", "is_updated"), [("w4-fp8", False), ("w4afp8", True)])
def test_layer_takes_int4_with_fp8_activations(run, device, format, is_updated):
    outputs, log = run("compare_packed", device=device, format=format, is_updated=is_updated)
    assert_close(*outputs, is_fp8=True)
    assert "moe_mlir runs experts: int4 with fp8 activations, packed" in log


@pytest.mark.parametrize(("runner", "step"), [("marlin", "is_updated"), ("triton", "compiles")])
def test_layer_takes_the_mxfp4_of_gpt_oss(run, device, runner, step):
    outputs, log = run("compare_gpt_oss", device=device, runner=runner, **{step: True})
    assert_close(*outputs)
    assert "moe_mlir runs experts: MXFP4, packed" in log


def test_layer_takes_the_bytes_of_moe_wna16(run, device):
    outputs, log = run("compare_packed", device=device, format="gptq-int8", method="moe_wna16")
    assert_close(*outputs)
    assert "moe_mlir runs experts: GPTQ, packed" in log


def test_layer_takes_mxfp4_that_is_padded_after_each_projection(run, device):
    settings = {"server": {"moe_runner_backend": "marlin"}, "intermediate_size": 192}
    outputs, log = run(
        "compare_packed", device=device, format="ct-mxfp4", serves_fused_mxfp4=True, **settings
    )
    assert_close(*outputs)
    assert "Using Mxfp4MoEMethod" in log


def test_packed_layer_refuses_a_call_that_it_cannot_run(run):
    (idle, error), _ = run("call_packed_with_another_top_k")
    assert idle.shape == (0, 256)
    assert "takes no call with another top_k than the layer's" in error


PACKING_REFUSALS = {
    "its zero points in another form": {"format": "w4a16-zeros"},
    "only a plain, combined SwiGLU": {"format": "w4afp8", "swiglu_limit": 10},
    "the runner deep_gemm": {"format": "mxfp4", "server": {"moe_runner_backend": "deep_gemm"}},
    "its first bias": {"format": "mxfp4", "apply_router_weight_on_input": True},
    "its gate is interleaved": {"format": "mxfp4", "activation": "situ", "gemm1_alpha": 2.0},
    "the memory saver": {"format": "gptq", "server": {"enable_memory_saver": True}},
    "LoRA is enabled": {"format": "gptq", "server": {"enable_lora": True}},
    "the load format is sharded_state": {
        "format": "gptq",
        "server": {"load_format": "sharded_state"},
    },
    "whether its gate is interleaved": {"format": "nvfp4"} | GPT_OSS,
    "without gemm1_alpha": {"format": "nvfp4", "gemm1_clamp_limit": 1.5},
}


@pytest.mark.parametrize("reason", PACKING_REFUSALS)
def test_unsupported_layer_is_not_packed(run, reason):
    outcome, log = run("offer_for_packing", **PACKING_REFUSALS[reason])
    assert outcome == (1, True)
    (line,) = (line for line in log.splitlines() if "moe_mlir leaves experts" in line)
    assert reason in line


@pytest.mark.parametrize("format", ["w4a16-zeros", "auto-round-int8-zeros"])
def test_sglang_cannot_load_these_zero_points(run, format):
    """So there is nothing for us to take over."""
    error, _ = run("load_without_us", format=format)
    assert "size" in error


def test_layer_follows_a_replaced_parameter(run):
    outputs, _ = run("replace_parameters")
    assert_close(*outputs)


def test_engine_updates_compressed_weights(serve):
    environment = {"MOE_MLIR_COMPRESSION": "always"}
    layers, log = serve(Checkpoint(), Checkpoint(seed=1), environment=environment)
    assert len(layers) == LAYERS
    assert f"{OURS}: float32, compressed" in log


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("compare", {"with_bias": True}),
        ("replace_parameters", {}),
        ("compile_forward", {}),
        ("call_twice", {"top_k": 2}),
    ],
)
def test_compressed_layer(run, job, settings):
    outputs, log = run("compress", inner=job, **settings)
    assert_close(*outputs)
    assert "float16, compressed" in log


def test_memory_saver_keeps_the_weights_in_place(run):
    outputs, log = run("compress", inner="compare", server={"enable_memory_saver": True})
    assert_close(*outputs)
    assert "in place, as the memory saver" in log


@pytest.mark.gpu
def test_graph_reads_updated_compressed_weights(run):
    (output, expected), log = run("compress", inner="replay_graph", dtype=torch.bfloat16)
    assert (output - expected).float().norm() < 0.015 * expected.float().norm()
    assert "bfloat16, compressed" in log


def test_layer_takes_no_tokens(run):
    output, _ = run("run_idle_rank")
    assert output.shape == (0, 256)


def test_layer_runs_under_torch_compile(run):
    outputs, _ = run("compile_forward", quantization=FP8["fp8-static"])
    assert_close(*outputs, is_fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [FORMULAS["scaled"], FP8_LAYERS["block"]], ids=["f16", "fp8"])
def test_graph_reads_updated_weights(run, settings):
    outputs, _ = run("replay_graph", **settings)
    assert_close(*outputs, is_fp8="quantization" in settings)


def test_deterministic_inference_does_not_depend_on_the_batch(run):
    server = {"enable_deterministic_inference": True}
    (alone, together), log = run("run_alone_and_together", server=server)
    assert torch.equal(alone, together)
    assert "in place, batch-invariant" in log


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"is_quantised": True}, "whose tokens are quantised already"),
        ({"top_k": 2}, "with another top_k than the layer's"),
    ],
    ids=["quantised", "top-k"],
)
def test_other_calls_go_to_triton(run, call, reason):
    outputs, log = run("call_twice", quantization=FP8["fp8-block"], **call)
    assert torch.equal(*outputs)
    assert log.count(f"moe_mlir leaves calls {reason} to SGLang") == 1


REFUSALS = {
    "its experts take LoRA adapters": {"has_lora": True},
    "the tensor cores of compute capability 7.5": {"capability": (7, 5)},
    "the runner deep_gemm": {"server": {"moe_runner_backend": "deep_gemm"}},
    "--enable-nvidia-megakernel": {"server": {"enable_nvidia_megakernel": True}},
    "the dispatcher deepep": {"dispatcher": "deepep"},
    "the weights of BlockInt8MoEMethod": {
        "quantization": FP8["fp8-block"] | {"quant_method": "blockwise_int8"}
    },
    "no_combine_rows": {"no_combine": True, "no_combine_rows": True},
    "gemm1_beta of 0.5": GPT_OSS | {"gemm1_beta": 0.5},
    "the activation gelu with this swiglu_limit": {"activation": "gelu", "swiglu_limit": 10},
    "the activation mish": {"activation": "mish"},
    "its first bias": {"with_bias": True, "apply_router_weight_on_input": True},
    "its top_k": {"top_k": None},
    "different blocks of scales": {"quantization": FP8["fp8-block"], "down_block": [128, 64]},
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_unsupported_layer_is_left_alone(run, reason):
    is_changed, log = run("offer", **REFUSALS[reason])
    assert not is_changed
    (line,) = (line for line in log.splitlines() if "moe_mlir" in line)
    assert "moe_mlir leaves experts" in line
    assert reason in line


def test_another_release_is_left_alone(run):
    hooks, log = run("register", version="1.1.0")
    assert hooks == []
    assert "leaves all layers to SGLang: expected version 1.0.x, found 1.1.0" in log
