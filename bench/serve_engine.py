"""Times one contender in a vLLM engine that runs inside this process."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import vllm
from vllm.model_executor.layers.fused_moe import RoutedExperts, fused_moe
from vllm.model_executor.model_loader import base_loader, register_model_loader

import moe_mlir
from bench import serve_weights
from bench.errors import BenchError
from bench.options import Serve
from bench.serve import PROMPT_TOKENS, Measurement
from bench.serve_models import BACKEND_PREFIX, PRESETS, TUNED
from bench.suites import OURS

_REPEATS = 3
_LEAST_SPREAD = 0.85


class _SeededLoader(base_loader.BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        serve_weights.draw(model, model_config.hf_config.num_hidden_layers)


def link_h200_tables(folder: Path) -> None:
    """Offers them under this device's name."""
    device = fused_moe.get_config_file_name(1, 1, None).removesuffix(".json").split("=")[-1]
    for table in Path(fused_moe.__file__).with_name("configs").glob("*=NVIDIA_H200[,.]*"):
        (folder / table.name.replace("NVIDIA_H200", device)).symlink_to(table)


def _choose_arguments(command: Serve, contender: str, model: Path) -> dict[str, Any]:
    prompts, length = command.prefill
    longest = max(length + 1, PROMPT_TOKENS + 1 + command.steps)
    arguments: dict[str, Any] = {
        "model": str(model),
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": longest,
        "max_num_seqs": max(prompts, *command.sequences),
        # Every batch is prefilled in one step, so that all its sequences decode together.
        "max_num_batched_tokens": max(
            prompts * length, PROMPT_TOKENS * max(command.sequences), longest
        ),
    }
    if command.model in PRESETS:
        register_model_loader("seeded")(_SeededLoader)
        arguments["load_format"] = "seeded"
    if contender.startswith(BACKEND_PREFIX):
        arguments["moe_backend"] = contender.removeprefix(BACKEND_PREFIX)
    graphs = {"cudagraph_capture_sizes": list(command.sequences)}
    compilation = graphs | command.engine.get("compilation_config", {})
    return arguments | command.engine | {"compilation_config": compilation}


def _read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def _time_preparation() -> Iterator[list[float]]:
    """The seconds between a model's loading and its first forward, where packing happens."""
    seconds: list[float] = []
    prepare = base_loader.process_weights_after_loading

    def timed(*arguments: Any, **keywords: Any) -> None:
        start = _read_clock()
        prepare(*arguments, **keywords)
        seconds.append(_read_clock() - start)

    with mock.patch.object(base_loader, "process_weights_after_loading", timed):
        yield seconds


@contextmanager
def _watch_our_kernels() -> Iterator[set[int]]:
    """The addresses of the weights that they run on: one for each layer."""
    addresses: set[int] = set()
    call = moe_mlir.Experts.__call__

    def watched(experts: moe_mlir.Experts, *inputs: Any, **keywords: Any) -> Any:
        tensors = keywords["tensors"]
        addresses.add(tensors["packed" if experts.config.packed else "down"].data_ptr())
        return call(experts, *inputs, **keywords)

    with mock.patch.object(moe_mlir.Experts, "__call__", watched):
        yield addresses


def _generate(llm: Any, prompts: int, length: int, new_tokens: int) -> float:
    """The seconds that it takes, from the same random prompts in every process."""
    generator = torch.Generator().manual_seed(prompts)
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    tokens = torch.randint(vocabulary, (prompts, length), generator=generator).tolist()
    requests = [{"prompt_token_ids": row} for row in tokens]
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )
    start = _read_clock()
    outputs = llm.generate(requests, sampling, use_tqdm=False)
    seconds = _read_clock() - start
    if any(len(output.outputs[0].token_ids) != new_tokens for output in outputs):
        raise BenchError(f"a sequence ended before its {new_tokens} tokens")
    return seconds


def _time(llm: Any, prompts: int, length: int, new_tokens: int) -> float:
    _generate(llm, prompts, length, min(new_tokens, 2))
    return statistics.median(_generate(llm, prompts, length, new_tokens) for _ in range(_REPEATS))


def _time_decoding(llm: Any, sequences: int, steps: int) -> float:
    """Tokens a second. A run that ends after its prefill gives the time to take away."""
    whole, prefill = (_time(llm, sequences, PROMPT_TOKENS, count) for count in (1 + steps, 1))
    return sequences * steps / (whole - prefill)


def _measure_spread(llm: Any, model: torch.nn.Module, command: Serve) -> float:
    """Graphs hide the routers' inputs. The final states stand in, as tokens differ least there."""
    sequences = max(command.sequences)
    states: list[torch.Tensor] = []
    with model.logits_processor.register_forward_pre_hook(
        lambda _, arguments: states.append(arguments[1].clone())
    ):
        _generate(llm, sequences, PROMPT_TOKENS, 1 + command.steps)
    steps = [step for step in states if len(step) == sequences]
    if len(steps) < command.steps:
        raise BenchError(f"{sequences} sequences did not decode together; is the KV cache full?")
    top_k = llm.llm_engine.model_config.hf_config.num_experts_per_tok
    spread = serve_weights.find_spread(model, steps, top_k)
    if spread < _LEAST_SPREAD:
        raise BenchError(f"a step hits only {spread:.0%} of the experts that uniform routing does")
    return spread


def _start(command: Serve, contender: str, folder: Path) -> tuple[Any, Any, float, float]:
    """The engine, its model, and the seconds to start and, of those, to prepare the weights."""
    with _watch_our_kernels() as ours, _time_preparation() as preparation:
        start = time.perf_counter()
        llm = vllm.LLM(**_choose_arguments(command, contender, folder))
        seconds = time.perf_counter() - start
        _generate(llm, 1, PROMPT_TOKENS, 2)
    (model,) = llm.apply_model(lambda model: model)
    layers = sum(isinstance(module, RoutedExperts) for module in model.modules())
    if not layers:
        raise BenchError("the model has no MoE layer")
    if len(ours) != (layers if contender == OURS else 0):
        raise BenchError(f"moe_mlir ran {len(ours)} of {layers} MoE layers")
    return llm, model, seconds, sum(preparation)


def measure(command: Serve, contender: str, folder: Path) -> Measurement:
    with tempfile.TemporaryDirectory() as tables, mock.patch.dict("os.environ") as environment:
        if contender == TUNED:
            link_h200_tables(Path(tables))
            environment["VLLM_TUNED_CONFIG_FOLDER"] = tables
        llm, model, start_seconds, prepare_seconds = _start(command, contender, folder)
        prompts, length = command.prefill
        cache = llm.llm_engine.vllm_config.cache_config
        return Measurement(
            device=vllm.platforms.current_platform.get_device_name(),
            vllm=vllm.__version__,
            start_seconds=start_seconds,
            prepare_seconds=prepare_seconds,
            cache_tokens=cache.num_gpu_blocks * cache.block_size,
            spread=_measure_spread(llm, model, command) if command.model in PRESETS else None,
            decode=[_time_decoding(llm, count, command.steps) for count in command.sequences],
            prefill=prompts * length / _time(llm, prompts, length, 1),
        )
