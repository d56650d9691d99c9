"""The plug-in in real vLLM, on the CPU and on a Hopper GPU."""

import functools
import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch

from checkpoints import EXPERTS, FORMATS, HIDDEN, WIDTH, Checkpoint
from comparisons import (
    NEW_TOKENS,
    check_generations,
    compute_logprobs,
    draw_prompts,
    load_reference,
)
from vllm_jobs import (
    ARGUMENTS,
    GPU_ARGUMENTS,
    SECONDS,
    VERSIONS,
    Engine,
    Job,
    make_cases,
    make_format_job,
    make_vllm_environment,
)

CHANGES = ("reload", "move")
COMPRESSED = {"environment": {"MOE_MLIR_COMPRESSION": "always"}, "says": ", compressed;"}
TP = {"tensor_parallel_size": 2}
EP = TP | {"enable_expert_parallel": True}
DP = {"data_parallel_size": 2}
EPLB = EP | {
    "enable_eplb": True,
    "eplb_config": {
        "window_size": 2,
        "step_interval": 3,
        "num_redundant_experts": 2,
        "use_async": False,
        "communicator": "torch_gloo",
    },
    # With Marlin, vLLM refuses EPLB before it comes to us.
    "moe_backend": "triton",
}
RETURNED_IDS = {"enable_return_routed_experts": True, "enable_prefix_caching": True}
#: On a GPU, vLLM 0.36 needs a newer torch to compile. It can capture whole forwards without that.
COMPILATION = {"0.26": {}, "0.36": {"mode": 0, "cudagraph_mode": "FULL"}}
#: The formats that a release refuses, or takes for another.
LACKED = {
    "0.26": ("w4afp8", "ct-mxfp4-fp8", "auto-round-int8-zeros"),
    "0.36": ("gptq-reordered", "w4a16-reordered"),
}


def ask_for_graphs(version):
    """Their sizes are those of the prompts' decoding and their prefill."""
    compilation = COMPILATION[version] | {"cudagraph_capture_sizes": [4, 48]}
    return {"enforce_eager": False, "compilation_config": compilation}


def list_formats(version):
    """The mixed checkpoint has a layer of ModelOpt's fp8."""
    return [format for format in FORMATS if format not in ("modelopt-fp8", *LACKED[version])]


def make_shared_job(version, format=None, **settings):
    """Qwen2-MoE has a shared expert. vLLM 0.36 runs it through its transformers back end."""
    ours = "routing" if version == "0.26" else "gate"
    return Job(Checkpoint("qwen2_moe", format), **{"ours": ours} | settings)


def list_model_jobs(version):
    """In float32, for whole generations."""
    jobs = {
        "qwen3": Job(steps=CHANGES, says="float32, in place", tries_settings=True),
        "compressed": Job(steps=("reload",), **COMPRESSED),
        "compressed-load": Job(steps=("load",), **COMPRESSED),
        "compressed-mixtral": Job(Checkpoint("mixtral"), ours="routing", **COMPRESSED),
        "compiled": make_shared_job(version, arguments={"enforce_eager": False}),
        "shared-w4a16": make_shared_job(version, "w4a16"),
        "groups": Job(Checkpoint("glm4_moe"), ours="routing"),
        "mixtral": Job(Checkpoint("mixtral"), ours="routing"),
        "gpt-oss": Job(Checkpoint("gpt_oss"), ours="routing"),
        "ids": Job(ours="experts", says="the ids are returned", arguments=RETURNED_IDS),
        "llama4": Job(Checkpoint("llama4_text"), ours="experts", says="CustomRoutingRouter"),
        "lora": Job(ours=None, says="LoRA", arguments={"enable_lora": True}),
        "wna16": make_format_job("awq", arguments={"quantization": "moe_wna16"}),
        "wna16-int8": make_format_job("gptq-int8", arguments={"quantization": "moe_wna16"}),
    }
    for format in list_formats(version):
        steps = CHANGES if format in ("fp8-block", "gptq", "mxfp4", "ct-nvfp4") else ()
        jobs[format] = make_format_job(format, steps=steps)
    # vLLM cannot run a padded layer to which the model gives its gate, as Qwen3 does.
    padded = {"steps": ("reload",), "is_padded": True, "ours": "routing", "says": "NVFP4"}
    jobs["nvfp4"] = Job(Checkpoint("mixtral", "nvfp4"), **padded)
    return jobs


def list_layer_jobs(version, formats):
    """In the types that serve, layer by layer."""
    return {
        "bf16": Job(dtype="bfloat16"),
        "f16": Job(dtype="float16"),
        "shared": make_shared_job(version, dtype="bfloat16"),
        **{f"bf16-{format}": make_format_job(format, dtype="bfloat16") for format in formats},
        # It replaces torch's operators for the rest of the process.
        "invariant": Job(
            dtype="bfloat16", says="batch-invariant", environment={"VLLM_BATCH_INVARIANT": "1"}
        ),
    }


def list_rank_jobs(version):
    dispatched = {"ours": "experts", "says": "exchanged"}
    jobs = {
        "tp": Job(arguments=TP),
        "ep": Job(arguments=EP, steps=("reload",)),
        "tp-fp8": make_format_job("fp8-block", arguments=TP),
        "tp-awq": make_format_job("awq", arguments=TP),
        "tp-mxfp4": make_format_job("mxfp4", arguments=TP),
        "tp-nvfp4": make_format_job("nvfp4", arguments=TP),
        "ep-w4a16": make_format_job("w4a16-zeros", arguments=EP),
        "dp": make_shared_job(version, arguments=DP, **dispatched),
        "dp-ep": Job(arguments=DP | {"enable_expert_parallel": True}, **dispatched),
        "dp-llama4": Job(Checkpoint("llama4_text"), arguments=DP, **dispatched),
    }
    # The CPU's model runner has no EPLB in vLLM 0.26.
    if version != "0.26":
        balanced = {"arguments": EPLB, "ours": "experts", "says": "EPLB", "steps": ("repeat",)}
        jobs |= {f"eplb-{f}": make_format_job(f, **balanced) for f in ("fp8-block", "w4a16")}
        jobs["eplb-compressed"] = Job(**balanced | COMPRESSED)
    return jobs


def list_graph_jobs(version):
    settings = {
        "dtype": "bfloat16",
        "arguments": ask_for_graphs(version) | {"enable_sleep_mode": True},
        "steps": ("sleep", *CHANGES, "discard"),
    }
    awake = {"dtype": "bfloat16", "arguments": ask_for_graphs(version), **COMPRESSED}
    return {
        "bf16": Job(**settings, says="in place, as sleep mode"),
        "compressed": Job(steps=("reload",), **awake),
        "compressed-load": Job(steps=("load",), **awake),
        "shared": make_shared_job(version, **settings),
        "fp8": make_format_job("fp8-block", **settings),
        "awq": make_format_job("awq", **settings),
        "nvfp4": make_format_job("nvfp4", **settings),
        # vLLM 0.26 does not reload gpt-oss's attention sinks, so they must not be discarded.
        "mxfp4": make_format_job("mxfp4", **settings | {"steps": ("sleep", *CHANGES)}),
    }


#: The jobs of a group share a process. Its name starts with the version.
ONE_RANK = {
    f"{v}-cpu": list_model_jobs(v)
    | list_layer_jobs(v, ["fp8-block", "fp8-static", "int8", "mxfp4"])
    for v in VERSIONS
}
TWO_RANKS = {f"{v}-ranks": list_rank_jobs(v) for v in VERSIONS}
#: On a GPU vLLM refuses 8 bits with zero points, for want of a kernel, before it comes to us.
LAYERS_ON_GPU = {
    f"{v}-cuda": list_layer_jobs(v, [f for f in list_formats(v) if f != "w8a16-zeros"])
    for v in VERSIONS
}
#: vLLM lets only one engine in a process sleep.
GRAPHS_ON_GPU = {
    f"{v}-{name}": {"graphs": job} for v in VERSIONS for name, job in list_graph_jobs(v).items()
}
GROUPS = ONE_RANK | TWO_RANKS | LAYERS_ON_GPU | GRAPHS_ON_GPU


@pytest.fixture(scope="session")
def run_group(make_environment, write_checkpoint, tmp_path_factory):
    @functools.cache
    def run(group):
        device = "cpu" if group in ONE_RANK | TWO_RANKS else "cuda"
        environment = make_vllm_environment(make_environment, group.split("-")[0], device)
        ranks = 2 if group in TWO_RANKS else 1
        folder = tmp_path_factory.mktemp(group)
        return Engine(GROUPS[group], environment, ranks, device, write_checkpoint, folder)

    return run


@pytest.fixture(
    params=[pytest.param(group, marks=pytest.mark.xdist_group(group)) for group in ONE_RANK]
)
def engine(request, run_group):
    return run_group(request.param)


@pytest.mark.parametrize(("group", "job"), make_cases(ONE_RANK | TWO_RANKS))
def test_matches_transformers(run_group, group, job):
    run_group(group).check(job)


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "job"), make_cases(LAYERS_ON_GPU))
def test_layers_on_gpu(run_group, group, job):
    run_group(group).check(job)


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "job"), make_cases(GRAPHS_ON_GPU))
def test_captured_graphs_see_changed_weights(run_group, group, job):
    run_group(group).check(job, is_replayed=True)


@pytest.mark.xdist_group("0.36-ranks")
@pytest.mark.parametrize("job", ["eplb-fp8-block", "eplb-w4a16", "eplb-compressed"])
def test_eplb_has_moved_experts(run_group, job):
    result = run_group("0.36-ranks").get_result(job)
    assert result["loaded"]["checksums"] != result["repeat"]["checksums"]


def test_packing_frees_the_originals(engine):
    result = engine.get_result("gptq")
    for step in "loaded", "reload":
        for sizes in result[step]["storage bytes"]:
            assert 0.5 <= sizes / (EXPERTS * 3 * HIDDEN * WIDTH) < 0.7


def test_switch_keys_the_compile_cache(engine):
    assert "MOE_MLIR_ENABLE" in engine.get_result("compiled")["factors"]


def test_settings_are_honoured(engine):
    results = engine.get_result("qwen3")["settings"]
    for name, result in results.items():
        if "output" not in result:
            continue
        parts = {
            "uneven groups": "experts only, as 8 experts do not form 3 groups",
            "gate with a bias": "experts, routing and gate",
        }
        assert result["says"].endswith(parts.get(name, "experts and routing"))
        torch.testing.assert_close(result["output"], result["expected"], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("clamped gelu", "the activation gelu, swiglu_limit=7.0"),
        ("silu with alpha", "the activation silu, swiglu_alpha=2.0"),
        ("other limit", "the activation swigluoai, swiglu_limit=5.0"),
        ("strict", "VLLM_STRICT_QUANT_SCHEME asks for activations of 4 bits"),
        ("marlin inputs", "VLLM_MARLIN_INPUT_DTYPE asks for quantised activations"),
        ("subclass", "what OtherExperts changes"),
        ("dispatcher", "the dispatcher flashinfer_nvlink_one_sided"),
        ("elastic", "elastic expert parallelism"),
        ("offloaded", "weights are offloaded"),
        ("load format", "the load format is tensorizer"),
    ],
)
def test_settings_are_refused(engine, name, reason):
    result = engine.get_result("qwen3")["settings"][name]
    assert reason in result["says"]
    assert result["method"].startswith("vllm.")


def call_entry_point(environment, prelude=""):
    program = f"""
import importlib.metadata, sys
{prelude}
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="moe_mlir")
entry.load()()
print(*sys.modules)
"""
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("value", ["", "0"])
def test_is_inert_without_the_switch(make_environment, value):
    process = call_entry_point(make_environment("vllm-0.26") | {"MOE_MLIR_ENABLE": value})
    modules = set(process.stdout.split())
    assert "moe_mlir._vllm" in modules
    assert not modules & {"torch", "vllm"}


def test_refuses_another_value_of_the_switch(make_environment):
    process = call_entry_point(make_environment("vllm-0.26") | {"MOE_MLIR_ENABLE": "yes"})
    assert "expected MOE_MLIR_ENABLE to be 0 or 1, found 'yes'" in process.stderr


def test_stays_out_of_other_releases(make_environment):
    prelude = "import vllm; vllm.__version__ = '0.31.0'"
    process = call_entry_point(make_environment("vllm-0.26"), prelude)
    assert "it supports vLLM 0.26 and 0.36, and this is 0.31.0" in process.stdout
    assert "moe_mlir._vllm_hooks" not in process.stdout


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def format_option(name, value):
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", value if isinstance(value, str) else json.dumps(value)]


def post_when_ready(server, log, url, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    deadline = time.monotonic() + SECONDS
    while "Application startup complete" not in log.read_text():
        assert server.poll() is None, log.read_text()[-8000:]
        assert time.monotonic() < deadline, log.read_text()[-8000:]
        time.sleep(0.5)
    with opener.open(request, timeout=SECONDS) as response:
        return json.load(response)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_serves_an_openai_request(make_environment, write_checkpoint, tmp_path, version, device):
    folder, port, log = write_checkpoint(Checkpoint()), find_free_port(), tmp_path / "log.txt"
    settings = ARGUMENTS | {"host": "127.0.0.1", "port": port, "skip_tokenizer_init": False}
    settings |= {"dtype": "float32"} if device == "cpu" else GPU_ARGUMENTS | ask_for_graphs(version)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder / "model"]
    for key, value in settings.items():
        command += format_option(key.replace("_", "-"), value)
    prompt = draw_prompts()[2]
    body = {
        "prompt": " ".join(f"w{token}" for token in prompt),
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "logprobs": 0,
    }
    environment = make_vllm_environment(make_environment, version, device)
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        reply = post_when_ready(server, log, f"http://127.0.0.1:{port}/v1/completions", body)
    finally:
        server.terminate()
        server.wait(SECONDS)
    assert log.read_text().count("moe_mlir runs model.layers.{0-1}.mlp.experts") == 1
    (choice,) = reply["choices"]
    tokens = [int(word.removeprefix("w")) for word in choice["text"].split()]
    logprobs, reference = choice["logprobs"]["token_logprobs"], load_reference(folder)
    if device == "cpu":
        check_generations(reference, [prompt], [{"tokens": tokens, "logprobs": logprobs}])
    else:
        # In bfloat16, a token near a tie may take another expert.
        expected = compute_logprobs(reference, prompt, tokens)[range(NEW_TOKENS), tokens]
        assert (torch.tensor(logprobs) - expected).abs().median() < 0.05
