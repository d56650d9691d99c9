"""The command line."""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.plans import DISPATCHERS
from bench.serve_models import BACKEND_PREFIX, PRESETS, STOCK, TUNED, list_contenders
from bench.suites import MMA_PEERS, MMA_TARGETS, OURS, OWN, PEERS, SHAPES, SUITES, Shape, Suite

_ROOT = Path(__file__).resolve().parents[1]
#: Options of moe-run that the benchmark sets, or that would make it time something else.
_RESERVED = {"input", "tokens", "target", "bench", "check", "json", "dtype", "output", "emit"}


@dataclass(frozen=True)
class Run:
    suites: list[Suite]
    contenders: list[str]
    moe_run: Path
    moe_run_arguments: list[str]
    json: Path
    arguments: list[str]
    #: None for the best that the GPU runs.
    target: str | None = None


@dataclass(frozen=True)
class Report:
    json: Path
    chart: Path | None


@dataclass(frozen=True)
class Sweep:
    suite: Suite
    moe_run: Path
    json: Path
    target: str | None = None


@dataclass(frozen=True)
class Plans:
    moe_run: Path
    json: Path
    dispatchers: tuple[str, ...]


@dataclass(frozen=True)
class Serve:
    #: A preset's name, or a folder.
    model: str
    contenders: list[str]
    sequences: tuple[int, ...]
    steps: int
    #: How many prompts, of how many tokens.
    prefill: tuple[int, ...]
    #: Further arguments of `vllm.LLM`.
    engine: dict[str, Any]
    json: Path


@dataclass(frozen=True)
class Storage:
    suite: Suite
    is_transposed: bool
    layers: int
    json: Path


@dataclass(frozen=True)
class Fetch:
    pass


def _parse_counts(text: str) -> tuple[int, ...]:
    parts = text.split(",")
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected positive integers with commas, not '{text}'")
    return tuple(map(int, parts))


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not '{text}'")
    return int(text)


def _parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"expected H,I,E,k or one of {', '.join(SHAPES)}")
    hidden, width, experts, top_k = _parse_counts(text)
    if top_k > experts:
        raise argparse.ArgumentTypeError(f"expected k ({top_k}) to be at most E ({experts})")
    return Shape(f"{hidden},{width},{experts},{top_k}", hidden, width, experts, top_k)


def _add_cell_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        type=_parse_shape,
        help=f"in place of the suites' shapes; may be repeated: H,I,E,k, {', '.join(SHAPES)}",
    )
    parser.add_argument(
        "--tokens", type=_parse_counts, metavar="N,...", help="in place of the suites' counts"
    )


def _add_file_options(parser: argparse.ArgumentParser, results: str) -> None:
    parser.add_argument(
        "--moe-run",
        type=Path,
        default=_ROOT / "build/bin/moe-run",
        metavar="FILE",
        help="default: build/bin/moe-run",
    )
    _add_json_option(parser, results)


def _add_json_option(parser: argparse.ArgumentParser, results: str) -> None:
    parser.add_argument(
        "--json",
        type=Path,
        default=_ROOT / "build" / results,
        metavar="FILE",
        help=f"where the results go (default: build/{results})",
    )


def _add_target_option(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--target", choices=MMA_TARGETS, help=meaning)


def _narrow(suite: Suite, options: argparse.Namespace) -> Suite:
    shapes = tuple(dict.fromkeys(options.shape or suite.shapes))
    return replace(suite, shapes=shapes, tokens=tuple(sorted(set(options.tokens or suite.tokens))))


def _check_blocks(parser: argparse.ArgumentParser, suite: Suite) -> None:
    depths = suite.format.block_depths
    for shape in suite.shapes:
        if depths and not suite.format.find_block_depth(shape.hidden, shape.width):
            parser.error(
                f"expected H ({shape.hidden}) and I ({shape.width}) to be multiples of "
                f"{min(depths)} for {suite.format.name}"
            )


def _make_run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python3 -m bench",
        usage="%(prog)s [options] [-- MOE-RUN-OPTIONS]\n"
        "       %(prog)s fetch\n"
        "       %(prog)s sweep [options]\n"
        "       %(prog)s plans [options]\n"
        "       %(prog)s serve [MODEL] [options]\n"
        "       %(prog)s weights [options]\n"
        "       %(prog)s report JSON [--chart SVG]",
        description="Times moe-run beside hand-written kernels, and prints Markdown tables.",
    )
    parser.add_argument(
        "--suite", action="append", choices=SUITES, help="may be repeated (default: grid)"
    )
    _add_cell_options(parser)
    _add_file_options(parser, "bench.json")
    _add_target_option(parser, "time this target's code, beside peers that keep to mma.sync")
    everyone = ", ".join([*OWN, *PEERS["cuda"], *PEERS["cpu"]])
    parser.add_argument("--contenders", metavar="NAME,...", help=f"{everyone} (default: all)")
    return parser


def _parse_run(arguments: list[str]) -> Run:
    parser = _make_run_parser()
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    extra = arguments[split + 1 :]
    for argument in extra:
        if argument.startswith("-") and argument.lstrip("-").split("=")[0] in _RESERVED:
            parser.error(f"the benchmark cannot pass {argument} to moe-run")

    suites = [_narrow(SUITES[name], options) for name in dict.fromkeys(options.suite or ["grid"])]
    if len({suite.device for suite in suites}) > 1:
        parser.error("the cpu suite cannot share a run with suites for the GPU")

    if options.target and suites[0].device == "cpu":
        parser.error("the cpu suite takes no --target")
    for suite in suites:
        _check_blocks(parser, suite)

    able = {name for suite in suites for name in suite.format.peers}
    if options.target:
        able &= set(MMA_PEERS)
    is_compression_set = any(word.lstrip("-").startswith("compression") for word in extra)
    own = OWN if any(suite.times_plain for suite in suites) and not is_compression_set else (OURS,)
    known = [*own, *(name for name in PEERS[suites[0].device] if name in able)]
    wanted = known if options.contenders is None else options.contenders.split(",")
    for name in wanted:
        if name not in known:
            parser.error(f"expected contenders among {', '.join(known)}, not '{name}'")
    if extra and not set(OWN) & set(wanted):
        parser.error("there are options for moe-run, but ours is not among the contenders")
    contenders = [name for name in known if name in wanted]
    program = options.moe_run.absolute()
    return Run(suites, contenders, program, extra, options.json, arguments, options.target)


def _parse_serve(arguments: list[str]) -> Serve:
    parser = argparse.ArgumentParser(
        prog="python3 -m bench serve",
        description="Times a whole model in vLLM, with the plug-in and without.",
    )
    add = parser.add_argument
    add("model", nargs="?", default="qwen3-30b", help=f"{', '.join(PRESETS)}, or a folder")
    known = f"{OURS}, {STOCK}, {TUNED} or {BACKEND_PREFIX}BACKEND"
    add("--contenders", metavar="NAME,...", help=f"{known} (default: the model's)")
    add("--sequences", type=_parse_counts, default="1,16,128", metavar="N,...", help="that decode")
    add("--steps", type=_parse_count, default=128, metavar="N", help="of decoding (default: 128)")
    add("--prefill", type=_parse_counts, default="8,1024", metavar="PROMPTS,TOKENS")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="arguments of vllm.LLM")
    _add_json_option(parser, "serve.json")
    options = parser.parse_args(arguments)
    model = options.model
    if model not in PRESETS and not Path(model, "config.json").is_file():
        parser.error(f"expected {', '.join(PRESETS)} or a folder with a config.json, not '{model}'")
    if len(options.prefill) != 2:
        parser.error("expected --prefill PROMPTS,TOKENS")
    if not isinstance(options.engine, dict):
        parser.error("expected --engine to be a JSON object")
    names = options.contenders.split(",") if options.contenders else list_contenders(model)
    for name in names:
        if name not in (OURS, STOCK, TUNED) and not name.startswith(BACKEND_PREFIX):
            parser.error(f"expected contenders among {known}, not '{name}'")
    sizes = tuple(sorted(set(options.sequences))), options.steps, options.prefill
    return Serve(model, list(dict.fromkeys(names)), *sizes, options.engine, options.json)


def _parse_storage(arguments: list[str]) -> Storage:
    parser = argparse.ArgumentParser(
        prog="python3 -m bench weights",
        description="Times weights that are read in place against packed ones, and the packing.",
    )
    in_place = [name for name, suite in SUITES.items() if suite.format.value_bits >= 8]
    parser.add_argument("--suite", choices=in_place, default="grid", help="default: grid")
    _add_cell_options(parser)
    parser.add_argument(
        "--transposed", action="store_true", help="store each matrix as [inputs, outputs]"
    )
    parser.add_argument(
        "--layers", type=_parse_count, help="of the first shape, to pack (default: 48; 2 on a CPU)"
    )
    _add_json_option(parser, "weights.json")
    options = parser.parse_args(arguments)
    suite = _narrow(SUITES[options.suite], options)
    _check_blocks(parser, suite)
    layers = options.layers or (2 if suite.device == "cpu" else 48)
    return Storage(suite, options.transposed, layers, options.json)


def parse(arguments: list[str]) -> Run | Report | Sweep | Plans | Serve | Storage | Fetch:
    if arguments[:1] == ["serve"]:
        return _parse_serve(arguments[1:])
    if arguments[:1] == ["weights"]:
        return _parse_storage(arguments[1:])
    if arguments[:1] == ["plans"]:
        parser = argparse.ArgumentParser(
            prog="python3 -m bench plans",
            description="Compares the planner's forecasts with the slowest rank's measured share.",
        )
        _add_file_options(parser, "plans.json")
        parser.add_argument(
            "--dispatcher",
            action="append",
            choices=DISPATCHERS,
            help="may be repeated (default: all)",
        )
        options = parser.parse_args(arguments[1:])
        dispatchers = tuple(dict.fromkeys(options.dispatcher or DISPATCHERS))
        return Plans(options.moe_run.absolute(), options.json, dispatchers)
    if arguments[:1] == ["sweep"]:
        parser = argparse.ArgumentParser(
            prog="python3 -m bench sweep",
            description="Compares the cost model's schedules with forced ones, on the grid.",
        )
        _add_cell_options(parser)
        _add_file_options(parser, "sweep.json")
        _add_target_option(parser, "sweep this target's schedules, in place of Hopper's")
        options = parser.parse_args(arguments[1:])
        suite = _narrow(SUITES["grid"], options)
        return Sweep(suite, options.moe_run.absolute(), options.json, options.target)
    if arguments[:1] == ["fetch"]:
        argparse.ArgumentParser(
            prog="python3 -m bench fetch", description="Downloads the peers into .peers/."
        ).parse_args(arguments[1:])
        return Fetch()
    if arguments[:1] == ["report"]:
        parser = argparse.ArgumentParser(
            prog="python3 -m bench report", description="Prints the tables of an earlier run."
        )
        parser.add_argument("json", type=Path, metavar="JSON")
        parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the first suite")
        options = parser.parse_args(arguments[1:])
        return Report(options.json, options.chart)
    return _parse_run(arguments)
