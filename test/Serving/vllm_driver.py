"""vllm_driver.py FOLDER

Runs the jobs of FOLDER/jobs.json in turn, each with an engine of its own in this process, and
saves what each shows as FOLDER/NAME.RANK.pt. It judges nothing.
"""

import collections
import contextlib
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.plugins import load_general_plugins

import moe_mlir
from moe_mlir._mirrors import Mirror
from packing_on_cpu import treat_packing_as_compression

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RECORDED_ROWS = 64
PADDING = 128


class Observer:
    """Sees our log, our calls, and the tokens that enter and leave each MoE layer."""

    def __init__(self):
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

        self.reset()
        logging.getLogger("vllm.moe_mlir").addFilter(self)
        call, forward = moe_mlir.Experts.__call__, MoERunner._forward_impl

        def count(experts, *inputs, **settings):
            self.calls[len(inputs)] += 1
            return call(experts, *inputs, **settings)

        def record(runner, tokens, *args, **settings):
            output = forward(runner, tokens, *args, **settings)
            self.record(runner.layer_name, tokens, output)
            return output

        moe_mlir.Experts.__call__, MoERunner._forward_impl = count, record

    def reset(self):
        #: `calls` counts by the number of inputs, which tells how much of the router is ours.
        self.log, self.calls, self.rows = [], collections.Counter(), {}

    def filter(self, record):
        self.log.append(record.getMessage())
        return True

    def record(self, layer, tokens, output):
        """CUDA graphs capture these copies, so the rows are those of a replay too."""
        if layer not in self.rows:
            self.rows[layer] = tokens.new_zeros(2, RECORDED_ROWS, tokens.shape[1])
        if isinstance(output, tuple):
            output = output[0] + output[1]
        for place, rows in zip(self.rows[layer], (tokens, output), strict=True):
            place[: len(rows)] = rows[:RECORDED_ROWS]

    def take_rows(self, count):
        return [rows[:, :count].cpu().clone() for rows in self.rows.values()]


def find_runners(llm):
    (model,) = llm.apply_model(lambda model: model)
    return [module for module in model.modules() if hasattr(module, "routed_experts")]


def generate(llm, prompts, count):
    settings = vllm.SamplingParams(temperature=0, max_tokens=count, logprobs=0, ignore_eos=True)
    requests = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
    return [
        {
            "tokens": list(output.token_ids),
            "logprobs": [
                found[token].logprob
                for token, found in zip(output.token_ids, output.logprobs, strict=True)
            ],
        }
        for output in (request.outputs[0] for request in requests)
    ]


def list_stored(runner):
    """The tensors that hold a layer's weights."""
    mirrors = getattr(runner.moe_mlir, "_mirrors", None)
    own = [p for p in runner.routed_experts.parameters() if not isinstance(p, Mirror)]
    return own + (list(mirrors.tensors.values()) if mirrors else [])


def observe(llm, observer, job):
    prompts = job["prompts"][RANK]
    observer.calls.clear()
    generate(llm, prompts, 1)
    prefill = observer.take_rows(sum(map(len, prompts)))
    generations = generate(llm, prompts, job["new_tokens"])
    decode = observer.take_rows(len(prompts))
    parameters = [list_stored(runner) for runner in find_runners(llm)]
    storages = [
        {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in own}
        for own in parameters
    ]
    return {
        "generations": generations,
        "rows": [torch.cat(pair, 1) for pair in zip(prefill, decode, strict=True)],
        "calls": dict(observer.calls),
        "addresses": [[p.data_ptr() for p in own] for own in parameters],
        "checksums": [sum(int(p.view(torch.uint8).sum()) for p in own) for own in parameters],
        "storage bytes": [sum(own.values()) for own in storages],
    }


def use_stale_memory(name):
    """What torch's function of that name allocates then holds NaN in every type."""
    allocate = getattr(torch, name)

    def allocate_used(*args, **settings):
        tensor = allocate(*args, **settings)
        tensor.untyped_storage().fill_(255)
        return tensor

    return mock.patch.object(torch, name, allocate_used)


@contextlib.contextmanager
def pad_layers():
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

    def pad(method, hidden, width, *_):
        return hidden + PADDING, width

    with (
        mock.patch.object(FusedMoEMethodBase, "maybe_roundup_sizes", pad),
        mock.patch.object(
            RoutedExperts, "__init__", use_stale_memory("empty")(RoutedExperts.__init__)
        ),
    ):
        yield


def reload(llm, folder):
    """vLLM takes fresh memory for it."""
    with use_stale_memory("empty_strided"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def load(llm, folder):
    """As trainers do, with no step before or after."""
    weights = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    llm.apply_model(lambda model: model.load_weights(weights.items()))


@torch.inference_mode()
def move(llm, folder):
    """As EPLB does, through the same views. Each expert takes the place of the next."""
    for runner in find_runners(llm):
        for rows in runner.get_expert_weights():
            rows.view(torch.uint8).copy_(rows.view(torch.uint8).roll(1, 0))


def repeat(llm, folder):
    pass


def put_to_sleep(llm, level):
    """vLLM asserts that the whole GPU then has more free memory, which other tests may take."""
    memory = torch.accelerator.get_memory_info()
    with mock.patch.object(torch.accelerator, "get_memory_info", return_value=memory):
        llm.sleep(level=level)


def sleep(llm, folder):
    put_to_sleep(llm, 1)
    llm.wake_up()


def discard(llm, folder):
    put_to_sleep(llm, 2)
    llm.wake_up(["weights"])
    reload(llm, folder)
    llm.wake_up(["kv_cache"])


def run(job, observer):
    with pad_layers() if job["is_padded"] else contextlib.nullcontext():
        llm = vllm.LLM(**job["arguments"])
    try:
        result = {"calls while loading": dict(observer.calls)}
        result["loaded"] = observe(llm, observer, job)
        for step in job["steps"]:
            STEPS[step](llm, job["other_model"])
            result[step] = observe(llm, observer, job)
        if job["tries_settings"]:
            from vllm_layers import try_settings

            result["settings"] = try_settings(llm.llm_engine.vllm_config)
        return result | {"log": observer.log, "factors": list(vllm.envs.compile_factors())}
    finally:
        llm.llm_engine.engine_core.shutdown()


STEPS = {step.__name__: step for step in (reload, load, move, repeat, sleep, discard)}


def main(folder):
    # vLLM 0.36 calls this as it shuts down, and the tests' torch is older than its own.
    torch.accelerator.empty_host_cache = lambda: None
    load_general_plugins()
    observer = Observer()
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        observer.reset()
        if RANKS > 1:
            store = (folder / f"{name}.store").as_uri()
            torch.distributed.init_process_group("gloo", store, rank=RANK, world_size=RANKS)
        try:
            with mock.patch.dict(os.environ, job["environment"]), treat_packing_as_compression():
                result = run(job, observer)
        except Exception:
            if RANKS > 1:
                raise
            result = {"error": traceback.format_exc()}
        torch.save(result, folder / f"{name}.{RANK}.pt")
        cleanup_dist_env_and_memory()
        torch.compiler.reset()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
