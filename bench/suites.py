"""What is measured: shapes, suites of them, and the jobs that cover several suites."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from bench.formats import BF16, FP8, INT8, MXFP4, MXFP4_FP8, W4A16, Format

Device = Literal["cuda", "cpu"]
Routing = Literal["uniform", "zipf"]

OURS = "ours"
#: The same without compression.
PLAIN = "ours-plain"
OWN = (OURS, PLAIN)
PEERS: dict[Device, tuple[str, ...]] = {
    "cuda": ("vllm", "triton_kernels", "grouped_mm", "deep_gemm", "humming", "flashinfer"),
    "cpu": ("transformers",),
}
#: Those of moe-run's targets that multiply with `mma.sync`, and the peers that can be held to it.
MMA_TARGETS = ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")
MMA_PEERS = ("vllm",)


@dataclass(frozen=True)
class Shape:
    """Every shape gets softmax routing and SwiGLU, and no shared expert."""

    name: str
    hidden: int
    width: int
    experts: int
    top_k: int

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.width

    def config(self) -> dict[str, object]:
        return {
            "model_type": "qwen3_moe",
            "dtype": "bfloat16",
            "num_hidden_layers": 1,
            "hidden_act": "silu",
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.width,
            "num_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "norm_topk_prob": True,
        }


@dataclass(frozen=True)
class Suite:
    name: str
    shapes: tuple[Shape, ...]
    tokens: tuple[int, ...]
    routing: Routing = "uniform"
    device: Device = "cuda"
    format: Format = BF16
    times_plain: bool = False

    def covers(self, job: "Job") -> bool:
        return job.shape in self.shapes and (job.format, job.routing) == (self.format, self.routing)


@dataclass(frozen=True)
class Job:
    """The cells that share weights and a pool of tokens."""

    shape: Shape
    routing: Routing
    tokens: tuple[int, ...]
    device: Device
    format: Format = BF16


_GPT_OSS = Shape("gpt-oss-20b", 2880, 2880, 32, 4)
#: Those whose sizes are whole blocks of fp8.
_EIGHT_BIT = (
    Shape("qwen3-30b", 2048, 768, 128, 8),
    Shape("mixtral-8x7b", 4096, 14336, 8, 2),
    Shape("deepseek-v3-tp8", 7168, 256, 256, 8),
    Shape("qwen3-next", 2048, 512, 512, 10),
)
_GRID = (*_EIGHT_BIT, _GPT_OSS)
_OFF_GRID = (
    Shape("deepseek-v2-lite", 2048, 1408, 64, 6),
    Shape("gemma-4-26b", 2816, 704, 128, 8),
    Shape("llama-4-scout", 5120, 8192, 16, 1),
    Shape("granite-3.1-1b", 1024, 512, 32, 8),
)
_GRID_TOKENS = (1, 16, 128, 1024, 8192)

SHAPES = {shape.name: shape for shape in _GRID + _OFF_GRID}
SUITES = {
    suite.name: suite
    for suite in (
        Suite("grid", _GRID, _GRID_TOKENS, times_plain=True),
        Suite("skew", _GRID, _GRID_TOKENS, routing="zipf"),
        Suite("off-grid", _OFF_GRID, (3, 48, 300, 3000)),
        Suite("fp8", _EIGHT_BIT, _GRID_TOKENS, format=FP8),
        Suite("int8", _EIGHT_BIT, _GRID_TOKENS, format=INT8),
        Suite("mxfp4", (_GPT_OSS,), _GRID_TOKENS, format=MXFP4),
        Suite("mxfp4-fp8", (_GPT_OSS,), _GRID_TOKENS, format=MXFP4_FP8),
        Suite("w4a16", (_GPT_OSS,), _GRID_TOKENS, format=W4A16),
        Suite("smoke", (SHAPES["granite-3.1-1b"],), (1, 2048)),
        Suite("cpu", (SHAPES["qwen3-30b"],), (1, 16, 512), device="cpu"),
    )
}


def plan_jobs(suites: Iterable[Suite]) -> list[Job]:
    """Covers each cell once. Jobs that can share a checkpoint are neighbours."""
    wanted: dict[tuple[Shape, Format], dict[tuple[Routing, Device], set[int]]] = {}
    for suite in suites:
        for shape in suite.shapes:
            kinds = wanted.setdefault((shape, suite.format), {})
            kinds.setdefault((suite.routing, suite.device), set()).update(suite.tokens)
    return [
        Job(shape, routing, tuple(sorted(tokens)), device, format)
        for (shape, format), kinds in wanted.items()
        for (routing, device), tokens in kinds.items()
    ]
