"""Jobs for vllm_driver.py, and the checks of what they show. CPUs and GPUs share both."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vllm_on_cpu
from checkpoints import LAYERS, Checkpoint
from comparisons import NEW_TOKENS, check_block, check_generations, draw_prompts, load_reference

VERSIONS = ("0.26", "0.36")
#: By how much of the layer is ours: the number of inputs of a call, and the log's words.
PARTS = {
    "gate": (1, "experts, routing and gate"),
    "routing": (2, "experts and routing"),
    "experts": (3, "experts only"),
}
#: What the log calls some of the formats.
LABELS = {
    "nvfp4": "NVFP4, packed",
    "ct-nvfp4": "NVFP4, packed",
    "modelopt-mixed": ("fp8 by tensor, in place", "MXFP8, in place"),
    "ct-mxfp8": "MXFP8, in place",
    "ct-mxfp4": "MXFP4, packed",
    "ct-mxfp4-fp8": "MXFP4 with fp8 activations, packed",
    "w8a16": "W8A16, packed",
    "w4-fp8": "int4 with fp8 activations, packed",
    "w4afp8": "int4 with fp8 activations, packed",
    "auto-round": "GPTQ, packed",
    "auto-round-zeros": "GPTQ, packed",
    "auto-round-int8-zeros": "GPTQ, packed",
    "w8a16-zeros": "W8A16, packed",
    "w4a16-reordered": "W4A16, packed",
}
ARGUMENTS = {
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 24,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "skip_tokenizer_init": True,
}
#: These avoid the kernels whose packages the requirements leave out.
GPU_ARGUMENTS = {
    "attention_backend": "TRITON_ATTN",
    "kernel_config": {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
    "gpu_memory_utilization": 0.01,
}
GPU_ENVIRONMENT = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
SECONDS = 1500


@dataclasses.dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint = dataclasses.field(default_factory=Checkpoint)
    dtype: str = "float32"
    #: A key of `PARTS`, or None for a layer that is left to vLLM.
    ours: str | None = "gate"
    #: Further words that the log must have, or those of each layer's own line.
    says: str | tuple[str, ...] = ""
    #: Of vllm_driver.py. `reload`, `load` and `discard` load the checkpoint of another seed.
    steps: tuple[str, ...] = ()
    #: Whether the engine then builds the layers of vllm_layers.py.
    tries_settings: bool = False
    #: Whether vLLM pads the hidden size, as it does for DeepEP.
    is_padded: bool = False
    arguments: dict = dataclasses.field(default_factory=dict)
    environment: dict = dataclasses.field(default_factory=dict)

    @property
    def other_checkpoint(self):
        return dataclasses.replace(self.checkpoint, seed=1)

    @property
    def tolerance(self):
        """Of a token's relative error. e4m3 has 3 bits of fraction, and is rounded to twice."""
        format = self.checkpoint.format or ""
        if "fp8" in format or format == "modelopt-mixed":
            return 0.07
        return 0.03 if format == "int8" else {"bfloat16": 0.01, "float16": 0.002}[self.dtype]

    def get_prompts(self, rank):
        """Ranks that are data parallel have batches of different sizes."""
        return draw_prompts()[rank:] if "data_parallel_size" in self.arguments else draw_prompts()


def make_format_job(format, **settings):
    """Only gpt-oss comes in MXFP4, and its model computes the logits."""
    if format == "mxfp4":
        return Job(Checkpoint("gpt_oss", format), **{"ours": "routing"} | settings)
    return Job(Checkpoint("qwen3_moe", format), **{"says": LABELS.get(format, "")} | settings)


def make_cases(groups):
    """For `parametrize`. The jobs of a group run in one process, and so on one worker."""
    return [
        pytest.param(group, name, id=f"{group}-{name}", marks=pytest.mark.xdist_group(group))
        for group, jobs in groups.items()
        for name in jobs
    ]


def make_vllm_environment(make_environment, version, device):
    is_cpu = device == "cpu"
    environment = make_environment(f"vllm-{version}", vllm_on_cpu.ENTRY_POINTS if is_cpu else {})
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return environment | (vllm_on_cpu.ENVIRONMENT if is_cpu else GPU_ENVIRONMENT)


def run_ranks(command, environment, ranks, folder):
    """Returns what they printed if one fails."""
    log = folder / "log.txt"
    with log.open("w") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, *command],
                env=environment
                | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)},
                stdout=output,
                stderr=output,
            )
            for rank in range(ranks)
        ]
        try:
            has_failed = any(process.wait(SECONDS) for process in processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    return log.read_text()[-8000:] if has_failed else None


class Engine:
    """Runs all jobs when it is made."""

    def __init__(self, jobs, environment, ranks, device, write_checkpoint, folder):
        self._jobs, self._ranks, self._folder = jobs, ranks, folder
        self._write = write_checkpoint
        described = {name: self._describe(job, device) for name, job in jobs.items()}
        (folder / "jobs.json").write_text(json.dumps(described))
        command = [Path(__file__).with_name("vllm_driver.py"), folder]
        self._failure = run_ranks(command, environment, ranks, folder)

    def _describe(self, job, device):
        arguments = ARGUMENTS | (GPU_ARGUMENTS if device == "cuda" else {}) | job.arguments
        arguments |= {"model": str(self._write(job.checkpoint) / "model"), "dtype": job.dtype}
        if self._ranks > 1:
            arguments["distributed_executor_backend"] = "external_launcher"
        reloads = {"reload", "load", "discard"} & set(job.steps)
        return {
            "arguments": arguments,
            "environment": job.environment,
            "steps": job.steps,
            "tries_settings": job.tries_settings,
            "is_padded": job.is_padded,
            "other_model": str(self._write(job.other_checkpoint) / "model") if reloads else None,
            "prompts": [job.get_prompts(rank) for rank in range(self._ranks)],
            "new_tokens": NEW_TOKENS,
        }

    def get_result(self, name, rank=0):
        path = self._folder / f"{name}.{rank}.pt"
        assert path.exists(), self._failure
        result = torch.load(path)
        assert "error" not in result, result["error"]
        return result

    def check(self, name, is_replayed=False):
        job = self._jobs[name]
        check_log(job, self.get_result(name)["log"])
        reference = load_reference(self._write(job.checkpoint))
        for step in "loaded", *job.steps:
            if step in ("reload", "load", "discard"):
                reference = load_reference(self._write(job.other_checkpoint))
            elif step == "move":
                for layer in reference.model.layers:
                    for parameter in layer.mlp.experts.parameters():
                        parameter.copy_(parameter.roll(1, 0))
            for rank in range(self._ranks):
                result = self.get_result(name, rank)
                check_calls(job, result, step, is_replayed)
                assert result[step]["addresses"] == result["loaded"]["addresses"]
                if job.dtype == "float32":
                    check_generations(reference, job.get_prompts(rank), result[step]["generations"])
                    continue
                assert len(result[step]["rows"]) == LAYERS
                for layer, (tokens, output) in enumerate(result[step]["rows"]):
                    check_block(reference, layer, tokens, output, job.tolerance)


def check_log(job, lines):
    expected = [("{0-1}", job.says)] if isinstance(job.says, str) else enumerate(job.says)
    for line, (layers, words) in zip(lines, expected, strict=True):
        if job.ours:
            assert line.startswith(f"moe_mlir runs model.layers.{layers}.")
            assert f"; {PARTS[job.ours][1]}" in line
        else:
            assert line.startswith(f"moe_mlir leaves model.layers.{layers}.mlp.experts to vLLM: ")
        assert words in line


def check_calls(job, result, step, is_replayed):
    """Every layer called our kernels in every forward, unless a CUDA graph did that."""
    expected = {PARTS[job.ours][0]: LAYERS * (1 + NEW_TOKENS)} if job.ours else {}
    if is_replayed:
        assert result["calls while loading"].keys() == expected.keys()
    assert result[step]["calls"] == ({} if is_replayed else expected)
