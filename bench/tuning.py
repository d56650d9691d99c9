"""Finds a peer's best configuration for each cell, and times and checks that."""

import contextlib
import gc
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import torch

from bench import method, peers, reference
from bench.errors import UnavailableError, describe
from bench.peers import Peer, Step, Value
from bench.recording import prepare_process, record
from bench.results import Outcome
from bench.suites import Device, Job
from bench.workload import Batch, Workload

#: A sweep of large GEMMs throttles a GPU. moe-run is timed on one that has been idle.
_REST_SECONDS = 0.2
_RESTS_FROM_TOKENS = 256


def _run_forwards(steps: list[Step], inputs: list[Value]) -> torch.Tensor:
    """Keeps only the last output, so that the forwards reuse their memory as moe-run's do."""
    for forward, value in enumerate(inputs):
        for step in steps:
            value = step(forward, value)
    return value


def _tune_stage(
    device: Device, variants: dict[str, Step], inputs: list[Value]
) -> tuple[str, dict[str, float | str]]:
    """The fastest variant's name, and each one's time or the reason that it cannot run."""
    problems = {}
    # All run before any is recorded, since a first run may replace scratch memory. They run every
    # forward, since each has its own number of padded rows, which may call for another kernel.
    for name, step in variants.items():
        try:
            _run_forwards([step], inputs)
        except Exception as error:
            problems[name] = describe(error)
    usable = [name for name in variants if name not in problems]
    if not usable:
        raise UnavailableError(next(iter(problems.values())))
    if len(usable) == 1:
        return usable[0], {**problems}
    works = {name: partial(_run_forwards, [variants[name]], inputs) for name in usable}
    totals = method.sweep({name: record(device, work).replay for name, work in works.items()})
    times = {name: total / len(inputs) for name, total in totals.items()}
    return min(times, key=times.__getitem__), {**times, **problems}


def _check(
    workload: Workload, peer: Peer, steps: list[Step], batches: list[Batch], output: torch.Tensor
) -> float | None:
    """The error of the timed output, or of an earlier forward if all its tokens are near ties."""
    for forward in reversed(range(len(batches))):
        batch = batches[forward]
        sample = reference.choose_sample(batch, peer.logit_type)
        if len(sample) == 0:
            continue
        if forward < len(batches) - 1:
            output = batch.tokens
            for step in steps:
                output = step(forward, output)
        return reference.find_error(workload, batch, output, sample)
    raise UnavailableError("every token is near a routing tie")


def _measure_cell(workload: Workload, peer: Peer, count: int) -> Outcome:
    device, batches = workload.job.device, workload.cut_batches(count)
    outcome: Outcome = {"status": "ok", "chosen": {}, "sweep": {}}
    inputs = values = [batch.tokens for batch in batches]
    steps = []
    for stage, variants in peer.make_stages(batches).items():
        best, times = _tune_stage(device, variants, values)
        if len(variants) > 1:
            outcome["chosen"][stage], outcome["sweep"][stage] = best, times
        steps.append(variants[best])
        values = [variants[best](forward, value) for forward, value in enumerate(values)]

    recording = record(device, partial(_run_forwards, steps, inputs))
    if device == "cuda" and count > _RESTS_FROM_TOKENS:
        time.sleep(_REST_SECONDS)
    outcome["us"] = method.time_replays(recording.replay) / len(batches)
    error = outcome["error"] = _check(workload, peer, steps, batches, recording.output)
    if error is None or error > workload.format.error_limit:
        outcome["status"] = "wrong"
        outcome["reason"] = f"relative error {error:.1e}" if error else "output not finite"
    return outcome


def rehearse(name: str, jobs: Sequence[Job]) -> None:
    """Runs every variant of a peer with one stage, which makes it compile them."""
    prepare_process(jobs[0].device)
    for job in jobs:
        workload = Workload(job)
        peer = peers.load(name)(workload)
        for batches in map(workload.cut_batches, job.tokens):
            (variants,) = peer.make_stages(batches).values()
            for step in variants.values():
                with contextlib.suppress(Exception):
                    _run_forwards([step], [batch.tokens for batch in batches])


def free_memory() -> None:
    """Leaves the GPU idle and empty for other processes."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def measure(name: str, cells: Sequence[tuple[Job, int]]) -> Iterator[Outcome]:
    """Yields an outcome for each job and token count."""
    prepare_process(cells[0][0].device)
    for job, group in groupby(cells, key=lambda cell: cell[0]):
        workload = Workload(job)
        peer = peers.load(name)(workload)
        for _, count in group:
            try:
                outcome = _measure_cell(workload, peer, count)
            except UnavailableError as error:
                outcome = {"status": "unavailable", "reason": str(error)}
            except Exception as error:
                outcome = {"status": "failed", "reason": describe(error)}
            if job.device == "cuda":
                # After a kernel's fault this raises, and a new process takes the next cell.
                torch.cuda.synchronize()
                # Nothing else gives back the memory of finished graphs.
                torch.cuda.empty_cache()
            yield outcome
