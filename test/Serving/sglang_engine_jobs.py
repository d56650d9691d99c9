"""Jobs on SGLang's whole engine."""

import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import sglang_shim  # noqa: F401

# isort: split
import sglang
from sglang.srt.plugins.hook_registry import HookRegistry

from moe_mlir import _sglang
from packing_on_cpu import treat_packing_as_compression

CALLS = "MOE_TEST_CALLS"


def note_calls():
    """A plug-in of the tests. Each process lists the weights that our kernels have run on."""

    def note(result, experts, *inputs, tensors, out):
        down = tensors.get("down", tensors.get("packed"))
        with Path(os.environ[CALLS]).open("a") as file:
            print(os.getpid(), down.data_ptr(), experts.config.top_k, *down.shape, file=file)

    HookRegistry.register("moe_mlir.Experts.__call__", note)
    treat_packing_as_compression().__enter__()


def generate(*, models, prompts, new_tokens, environment, forks=True, **arguments):
    """Starts the engine on the first of `models`, and updates its weights to each of the others."""
    calls = Path("calls").absolute()
    calls.touch()
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="", **{CALLS: str(calls)})
    if forks:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
    engine = sglang.Engine(
        model_path=models[0],
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        skip_tokenizer_init=True,
        disable_custom_all_reduce=True,
        disable_overlap_schedule=True,
        max_total_tokens=512,
        max_running_requests=8,
        sleep_on_idle=True,
        log_level="info",
        **arguments,
    )
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    generations = []
    with engine:
        for index, model in enumerate(models):
            if index:
                update_weights(engine, model)
            outputs = engine.generate(
                input_ids=prompts, sampling_params=sampling, return_logprob=True
            )
            generations.append([read_generation(output) for output in outputs])
    lines = set(calls.read_text().splitlines())
    return generations, [tuple(map(int, line.split()[2:])) for line in lines]


def update_weights(engine, model):
    # The scheduler answers a request before it drops it, and refuses an update in between.
    while not engine.flush_cache().success:
        time.sleep(0.1)
    is_updated, message, *_ = engine.update_weights_from_disk(model)
    assert is_updated, message


def read_generation(output):
    logprobs, tokens, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)
    return {"tokens": list(tokens), "logprobs": list(logprobs)}


def register(*, version):
    """The targets of the hooks that the plug-in registers."""
    with mock.patch("sglang.version.__version__", version):
        _sglang.register()
    return list(HookRegistry._hooks)
