"""Times a whole model in vLLM, with our plug-in and without."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from bench.isolation import Child, ChildError
from bench.options import Serve
from bench.progress import Progress
from bench.serve_models import PRESETS
from bench.suites import OURS
from bench.tables import format_table

#: Of each sequence that decodes.
PROMPT_TOKENS = 32

_PATIENCE_SECONDS = 1800
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Every contender compiles for itself, and none profits from the one before.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    # vLLM otherwise reaches out to find its address, and to report its use.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Measurement:
    device: str
    vllm: str
    start_seconds: float
    prepare_seconds: float
    cache_tokens: int
    #: The experts that a step hits, over those of uniform routing. Only presets have it.
    spread: float | None
    #: Tokens a second, for each count of sequences.
    decode: list[float]
    prefill: float

    @property
    def rates(self) -> list[float]:
        return [*self.decode, self.prefill]


#: By contender. A text says why there is no measurement.
Outcomes = Mapping[str, Measurement | str]


def _produce(command: Serve, contender: str, folder: Path, log: Path) -> Iterator[Measurement]:
    os.environ.update(_ENVIRONMENT, MOE_MLIR_ENABLE=str(int(contender == OURS)))
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    from bench import serve_engine

    yield serve_engine.measure(command, contender, folder)


def _run(command: Serve, contender: str, folder: Path) -> Measurement | str:
    log = command.json.with_name(f"{command.json.stem}-{contender.replace(':', '-')}.log")
    with closing(Child(partial(_produce, command, contender, folder, log))) as child:
        try:
            return child.receive(_PATIENCE_SECONDS)
        except ChildError as error:
            return f"{error}; see {log}"


def _save(command: Serve, outcomes: Outcomes) -> None:
    contenders = {
        name: {"reason": outcome} if isinstance(outcome, str) else asdict(outcome)
        for name, outcome in outcomes.items()
    }
    settings = {key: value for key, value in asdict(command).items() if key != "json"}
    command.json.write_text(json.dumps({"version": 1, **settings, "contenders": contenders}))


def measure(command: Serve) -> Outcomes:
    outcomes: dict[str, Measurement | str] = {}
    progress = Progress(len(command.contenders))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(command.model)
        if command.model in PRESETS:
            folder = Path(scratch)
            (folder / "config.json").write_text(json.dumps(PRESETS[command.model].config))
        for contender in command.contenders:
            with progress.step(f"{command.model}, {contender}"):
                outcomes[contender] = _run(command, contender, folder)
            _save(command, outcomes)
    return outcomes


def render(command: Serve, outcomes: Outcomes) -> str:
    measured = {name: one for name, one in outcomes.items() if isinstance(one, Measurement)}
    parts = []
    if measured:
        first = next(iter(measured.values()))
        parts.append(f"{command.model} in vLLM {first.vllm} on {first.device}, in tokens a second:")
        parts.append(_render_table(command, measured))
    if spreads := [one.spread for one in measured.values() if one.spread is not None]:
        parts.append(
            f"A step of {max(command.sequences)} sequences hits at least {min(spreads):.0%} as "
            "many experts as with uniform routing."
        )
    if failures := [f"- {name}: {why}" for name, why in outcomes.items() if name not in measured]:
        parts.append("\n".join(failures))
    return "\n\n".join(parts) + "\n"


def _render_table(command: Serve, measured: Mapping[str, Measurement]) -> str:
    heading = ["", *(f"Decode {count}" for count in command.sequences)]
    heading += ["Prefill {} x {}".format(*command.prefill), "Start, s", "Preparing weights, s"]
    heading += ["KV cache, tokens"]
    rows = [
        [
            name,
            *(f"{rate:,.0f}" for rate in one.rates),
            f"{one.start_seconds:.0f}",
            f"{one.prepare_seconds:.1f}",
            f"{one.cache_tokens:,}",
        ]
        for name, one in measured.items()
    ]
    peers = [one.rates for name, one in measured.items() if name != OURS]
    if OURS in measured and peers:
        columns = zip(measured[OURS].rates, *peers, strict=True)
        ratios = [f"{ours / max(others):.2f}" for ours, *others in columns]
        rows.append(["Ours over vLLM's best", *ratios, "", "", ""])
    return format_table(heading, rows)
