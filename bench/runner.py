"""Takes the contenders through all cells, one contender at a time, and saves after each result.

This process only forks others; see isolation.py.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby

from bench import method, needs, ours, survey, tables, tuning, workers
from bench.isolation import Child, ChildError, map_isolated
from bench.moe_run import MoeRun
from bench.options import Run
from bench.progress import Progress
from bench.results import Cell, Outcome, Results, save, select_cells
from bench.suites import OURS, OWN, PLAIN, Job, plan_jobs

#: A peer that takes longer over one cell on a GPU has hung.
_PATIENCE_SECONDS = {"cuda": 60, "cpu": None}

#: Each is a job and a number of tokens.
_Cells = list[tuple[Job, int]]


def _fail(error: ChildError) -> Outcome:
    return {"status": "failed", "reason": str(error)}


def _name_layer(job: Job) -> str:
    return f"{job.shape.name}, {job.format.name}"


def _describe(contender: str, job: Job, *counts: int) -> str:
    tokens = ",".join(map(str, counts))
    return f"{contender}, {_name_layer(job)}, {job.routing}, T = {tokens}"


def _list_cells(contender: str, run: Run) -> _Cells:
    def takes_part(job: Job) -> bool:
        if contender == PLAIN:
            return any(suite.times_plain and suite.covers(job) for suite in run.suites)
        return contender in (OURS, *job.format.peers)

    jobs = filter(takes_part, plan_jobs(run.suites))
    return [(job, count) for job in jobs for count in job.tokens]


def _list_jobs(cells: _Cells) -> list[Job]:
    return list(dict.fromkeys(job for job, _ in cells))


def _count_steps(plan: dict[str, _Cells]) -> int:
    """Our jobs, and the peers' cells."""
    return sum(len(_list_jobs(cells) if name in OWN else cells) for name, cells in plan.items())


class _Runner:
    results: Results

    def __init__(self, run: Run) -> None:
        self._run = run
        self._jobs = plan_jobs(run.suites)
        optional = [name for name in run.contenders if name in needs.OPTIONAL_PEERS]
        self._missing = {name: why for name in optional if (why := needs.find_missing(name))}
        present = (name for name in run.contenders if name not in self._missing)
        self._plan = {name: _list_cells(name, run) for name in present}
        self._triton_peers = [name for name in run.contenders if name not in (*OWN, *optional)]
        self._precompiles = bool(self._triton_peers) and self._jobs[0].device == "cuda"
        self._workers: dict[tuple[str, str], workers.Worker] = {}
        self._turns: dict[tuple[str, Job, int], list[Outcome]] = {}
        self._start = time.monotonic()
        self._worker_jobs: dict[tuple[str, str], list[Job]] = {}
        for name in optional:
            for job in _list_jobs(self._plan.get(name, [])):
                self._worker_jobs.setdefault((name, _name_layer(job)), []).append(job)
        # The survey, and the waits for the peers' kernels.
        waits = (3 if self._precompiles else 1) + len(self._worker_jobs)
        self._progress = Progress(waits + _count_steps(self._plan))

    def _say(self, text: str) -> None:
        if self._progress.is_shown:
            print(f"{time.monotonic() - self._start:5.1f} s  {text}", file=sys.stderr, flush=True)

    def _get_cell(self, job: Job, count: int) -> Cell:
        return select_cells(self.results, job.shape.name, job.format.name, job.routing)[count]

    def _add(self, contender: str, job: Job, count: int, outcome: Outcome) -> None:
        turns = self._turns.setdefault((contender, job, count), [])
        self._get_cell(job, count)["contenders"][contender] = method.join_turns(turns, outcome)
        turns.append(outcome)
        save(self.results, self._run.json)
        result = f"{tables.format_outcome(outcome)} {outcome.get('reason', 'µs')}"
        self._say(f"{_describe(contender, job, count)}: {result}")

    def _survey(self) -> None:
        child = Child(lambda: [survey.survey(self._run, self._jobs)])
        with closing(child), self._progress.step("measuring the ceilings"):
            self.results = child.receive()
        save(self.results, self._run.json)
        self._say(f"measured the ceilings of {self.results['device']}")

    def _report_missing(self) -> None:
        for name, reason in self._missing.items():
            for job, count in _list_cells(name, self._run):
                outcome: Outcome = {"status": "unavailable", "reason": reason}
                self._get_cell(job, count)["contenders"][name] = outcome
            self._say(f"{name}: {reason}")
        save(self.results, self._run.json)

    def _measure_own(self, name: str, cells: _Cells) -> None:
        """Runs whole jobs even for a few of their cells, since the tokens depend on the job."""
        arguments = self._run.moe_run_arguments + ["--compression=never"] * (name == PLAIN)
        measure = partial(ours.measure, MoeRun(self._run.moe_run, arguments, self._run.target))
        jobs = _list_jobs(cells)
        steps = [_describe(name, job, *job.tokens) for job in jobs]
        for job, outcomes in self._progress.follow(steps, map_isolated(measure, jobs, None)):
            for count in (count for count in job.tokens if (job, count) in cells):
                outcome = _fail(outcomes) if isinstance(outcomes, ChildError) else outcomes[count]
                self._add(name, job, count, outcome)

    def _measure_ours(self, plan: dict[str, _Cells]) -> None:
        for name in OWN:
            self._measure_own(name, plan.get(name, []))

    def _run_peer(
        self, name: str, cells: _Cells
    ) -> Iterator[tuple[tuple[Job, int], Outcome | ChildError]]:
        if name not in needs.OPTIONAL_PEERS:
            patience = _PATIENCE_SECONDS[self._jobs[0].device]
            yield from map_isolated(partial(tuning.measure, name), cells, patience)
            return
        for layer, own in groupby(cells, key=lambda cell: _name_layer(cell[0])):
            yield from self._workers[name, layer].measure(list(own))

    def _measure_peer(self, name: str, cells: _Cells) -> None:
        steps = [_describe(name, job, count) for job, count in cells]
        measured = self._run_peer(name, cells)
        for (job, count), result in self._progress.follow(steps, measured):
            self._add(name, job, count, _fail(result) if isinstance(result, ChildError) else result)

    def _measure_peers(self, plan: dict[str, _Cells]) -> None:
        for name, cells in plan.items():
            if name not in OWN:
                self._measure_peer(name, cells)

    def _has_turn_left(self, contender: str, job: Job, count: int) -> bool:
        """Only a time that can be compared with another is worth taking again."""
        cell = self._get_cell(job, count)
        rivals = [name for name, one in cell["contenders"].items() if one["status"] == "ok"]
        is_compared = contender in rivals and len(rivals) > 1
        return is_compared and len(self._turns[contender, job, count]) < cell["turns"]

    def _take_further_turns(self) -> None:
        while True:
            plan = {
                name: [cell for cell in cells if self._has_turn_left(name, *cell)]
                for name, cells in self._plan.items()
            }
            if not any(plan.values()):
                return
            self._say("taking another turn in the cells at the power cap")
            self._progress = Progress(_count_steps(plan))
            self._measure_ours(plan)
            self._measure_peers(plan)

    def _start_compiling(self) -> Child[str]:
        from bench.precompile import precompile

        return Child(partial(precompile, self._triton_peers, self._jobs))

    def _hear_from(self, compiler: Child[str] | None, step: str) -> Child[str] | None:
        """Waits for the compiler's next line, and returns the compiler unless it has failed."""
        if not self._precompiles:
            return None
        try:
            with self._progress.step(step):
                line = compiler.receive() if compiler else None
        except ChildError as error:
            print(f"bench: kernels will be compiled as they run, after: {error}", file=sys.stderr)
            return None
        if line:
            self._say(line)
        return compiler

    def _compile_optional_peers(self, stack: ExitStack) -> None:
        limit = workers.make_limit()
        for key, jobs in self._worker_jobs.items():
            self._workers[key] = stack.enter_context(closing(workers.Worker(key[0], jobs, limit)))
        for (name, layer), worker in self._workers.items():
            with self._progress.step(f"compiling {name} for {layer}"):
                worker.wait()
            self._say(f"compiled {name} for {layer}")

    def measure(self) -> None:
        self._survey()
        self._report_missing()
        with ExitStack() as stack:
            compiler = None
            if self._precompiles:
                compiler = stack.enter_context(closing(self._start_compiling()))
            self._compile_optional_peers(stack)
            compiler = self._hear_from(compiler, "listing the peers' kernels")
            self._measure_ours(self._plan)
            self._hear_from(compiler, "compiling the peers' kernels")
            self._measure_peers(self._plan)
            self._take_further_turns()


def measure(run: Run) -> Results:
    runner = _Runner(run)
    runner.measure()
    return runner.results
