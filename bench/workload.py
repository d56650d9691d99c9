"""Weights, tokens and routing. They come from fixed seeds, so every process makes the same."""

from dataclasses import dataclass
from functools import cached_property

import torch

from bench import method, zipf
from bench.suites import Job
from bench.weights import Weights, quantise

DTYPE = torch.bfloat16

_ROUTER, _GATE_UP, _DOWN, _POOL, _CALIBRATION, _RANKING = range(6)
_CALIBRATION_TOKENS = 16384
_CALIBRATION_STEPS = 60


@dataclass(frozen=True)
class Batch:
    """One forward's tokens, with their routing in float32."""

    tokens: torch.Tensor  # [T, H]
    logits: torch.Tensor  # [T, E]
    experts: torch.Tensor  # [T, k]
    weights: torch.Tensor  # [T, k]

    @property
    def mean_rows(self) -> float:
        """The rows that an expert has on average."""
        return float(self.experts.numel() / self.logits.shape[1])

    def count_rows(self) -> torch.Tensor:
        """The number of rows of each expert."""
        return torch.bincount(self.experts.flatten(), minlength=self.logits.shape[1])

    def sort_rows(self) -> torch.Tensor:
        """Each row's `token * k + choice`, with the rows in order of expert."""
        return self.experts.flatten().argsort(stable=True)


class Workload:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.shape = job.shape
        self.format = job.format
        self.block_depth = job.format.find_block_depth(job.shape.hidden, job.shape.width)

    def _draw(self, seed: int, size: tuple[int, ...], deviation: float = 1) -> torch.Tensor:
        generator = torch.Generator(self.job.device).manual_seed(seed)
        values = torch.empty(size, dtype=DTYPE, device=self.job.device)
        return values.normal_(std=deviation, generator=generator)

    def _draw_weights(self, seed: int, *size: int) -> torch.Tensor:
        return self._draw(seed, size, size[-1] ** -0.5)

    def _draw_experts(self, seed: int, rows: int, depth: int) -> Weights:
        matrices = self._draw_weights(seed, self.shape.experts, rows, depth)
        return quantise(matrices, self.format, self.block_depth)

    @cached_property
    def router(self) -> torch.Tensor:
        return self._draw_weights(_ROUTER, self.shape.experts, self.shape.hidden)

    @cached_property
    def gate_up(self) -> Weights:
        """[E, 2I, H], with the gate's rows first."""
        return self._draw_experts(_GATE_UP, 2 * self.shape.width, self.shape.hidden)

    @cached_property
    def down(self) -> Weights:
        return self._draw_experts(_DOWN, self.shape.hidden, self.shape.width)

    @cached_property
    def ranking(self) -> torch.Tensor:
        """The experts, from the one that skew makes busiest down."""
        generator = torch.Generator().manual_seed(_RANKING)
        return torch.randperm(self.shape.experts, generator=generator).to(self.job.device)

    @cached_property
    def pool(self) -> torch.Tensor:
        """Enough tokens that no two forwards of a cell share one."""
        job = self.job
        rows = max(count * method.count_forwards(job.device, count) for count in job.tokens)
        pool = self._draw(_POOL, (rows, self.shape.hidden))
        return (pool + self._find_skewing_mean()).to(DTYPE) if job.routing == "zipf" else pool

    def _find_skewing_mean(self) -> torch.Tensor:
        """A vector that, added to every token, shifts the logits until the choices follow Zipf."""
        shape, router = self.shape, self.router.float()
        logits = self._draw(_CALIBRATION, (_CALIBRATION_TOKENS, shape.hidden)).float() @ router.T
        shares = torch.tensor(zipf.find_shares(shape.experts, shape.top_k), device=router.device)
        wanted = shares[self.ranking.argsort()] * _CALIBRATION_TOKENS * shape.top_k
        shift = torch.zeros_like(wanted)
        for _ in range(_CALIBRATION_STEPS):
            chosen = (logits + shift).topk(shape.top_k).indices
            counts = torch.bincount(chosen.flatten(), minlength=shape.experts)
            # Log-odds keep their slope for an expert that nearly every token takes.
            miss = (wanted / _CALIBRATION_TOKENS).logit(1e-3)
            miss -= (counts / _CALIBRATION_TOKENS).logit(1e-3)
            shift += 0.2 * miss
        # The shortest vector with these logits. The ridge covers more experts than dimensions.
        gram = (router @ router.T).cpu() + 1e-3 * torch.eye(shape.experts)
        return torch.linalg.solve(gram, (shift - shift.mean()).cpu()).to(router.device) @ router

    def route(self, tokens: torch.Tensor) -> Batch:
        logits = tokens.float() @ self.router.float().T
        best, experts = logits.topk(self.shape.top_k)
        return Batch(tokens, logits, experts, best.softmax(dim=-1))

    def cut_batch(self, count: int, forward: int) -> Batch:
        """The tokens that moe-run gives the same forward."""
        return self.route(self.pool[forward * count : (forward + 1) * count])

    def cut_batches(self, count: int) -> list[Batch]:
        forwards = method.count_forwards(self.job.device, count)
        return [self.cut_batch(count, forward) for forward in range(forwards)]
