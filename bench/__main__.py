"""The entry point. Only a run imports torch."""

import importlib.util
import os
import signal
import sys

from bench import chart, fetch, needs, options, plans, results, serve, sweep, tables
from bench.errors import BenchError
from bench.moe_run import check_program
from bench.suites import OURS, OWN


def _check_requirements(run: options.Run) -> None:
    if set(OWN) & set(run.contenders):
        check_program(run.moe_run)
    for name in run.contenders:
        if name not in needs.OPTIONAL_PEERS and (missing := needs.find_missing(name)):
            raise BenchError(missing)
    packages = ["torch", "numpy"]
    if set(run.contenders) - set(OWN):
        packages.append("triton" if run.suites[0].device == "cuda" else "transformers")
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise BenchError(f"{package} is missing; install requirements/bench.txt")


def _run(run: options.Run) -> None:
    _check_requirements(run)
    run.json.parent.mkdir(parents=True, exist_ok=True)
    if run.target:
        # On Hopper, Triton would multiply with wgmma.
        os.environ["DISABLE_MMA_V3"] = "1"
    from bench import runner

    # Unwinding removes the checkpoint, which may be gigabytes of memory.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    measured = runner.measure(run)
    print(tables.render(measured), end="")
    cells = measured["cells"]
    failures = sum(
        any(
            cell["contenders"][name]["status"] != "ok" for name in OWN if name in cell["contenders"]
        )
        for cell in cells
    )
    if failures:
        raise BenchError(f"moe-run failed in {failures} of {len(cells)} cells")


def _require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise BenchError(f"{package} is missing; install it with pip")


def _serve(command: options.Serve) -> None:
    _require("vllm", "moe_mlir")
    command.json.parent.mkdir(parents=True, exist_ok=True)
    outcomes = serve.measure(command)
    print(serve.render(command, outcomes), end="")
    if isinstance(outcomes.get(OURS), str):
        raise BenchError("vLLM was not timed with the plug-in")


def _compare_storage(command: options.Storage) -> None:
    _require("torch", "moe_mlir")
    command.json.parent.mkdir(parents=True, exist_ok=True)
    from bench import storage

    print(storage.render(*storage.measure(command)), end="")


def _report(report: options.Report) -> None:
    measured = results.load(report.json)
    print(tables.render(measured), end="")
    if report.chart:
        report.chart.write_text(chart.render(measured, measured["suites"][0]), encoding="utf-8")


def main() -> None:
    command = options.parse(sys.argv[1:])
    try:
        if isinstance(command, options.Run):
            _run(command)
        elif isinstance(command, options.Sweep):
            check_program(command.moe_run)
            command.json.parent.mkdir(parents=True, exist_ok=True)
            cells = sweep.measure(command.moe_run, command.suite, command.json, command.target)
            print(sweep.render(cells), end="")
        elif isinstance(command, options.Plans):
            check_program(command.moe_run)
            command.json.parent.mkdir(parents=True, exist_ok=True)
            forwards = plans.measure(command.moe_run, command.json, command.dispatchers)
            print(plans.render(forwards), plans.render_losses(forwards), sep="\n", end="")
        elif isinstance(command, options.Serve):
            _serve(command)
        elif isinstance(command, options.Storage):
            _compare_storage(command)
        elif isinstance(command, options.Report):
            _report(command)
        else:
            fetch.fetch()
    except (BenchError, OSError) as error:
        sys.exit(f"bench: error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
