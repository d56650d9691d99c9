"""What the tests of several ranks share."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import Shape, needs_gpu, rounded, sigmoid, top_mask

EXCHANGES = ["all-gather", "all-to-all", "low-latency", "low-latency-nccl"]
DISPATCHERS = ["local", *EXCHANGES]


def case(backend, *values):
    """Parameters that begin with the back end."""
    return pytest.param(backend, *values, marks=[pytest.mark.ranks] * needs_gpu(backend))


def plan(tp, ep, dispatcher):
    """The options that force a plan. `low-latency-nccl` does without peer memory."""
    options = ["--ranks", tp * ep, "--parallel", f"tp={tp},ep={ep}"]
    options += ["--dispatcher", dispatcher.removesuffix("-nccl")]
    return options + ["--no-peer-memory"] * dispatcher.endswith("-nccl")


def assert_plan(report, tp, ep, dispatcher):
    sharding = report["sharding"]
    assert (sharding["tp"], sharding["ep"]) == (tp, ep)
    if dispatcher != "auto":
        assert {run["dispatcher"] for run in report["runs"]} == {dispatcher.removesuffix("-nccl")}
        assert sharding["peer_memory"] == (dispatcher in ("local", "low-latency"))


def listed(counts):
    return ",".join(map(str, counts))


class Checkpoint:
    """A random DeepSeek-style layer with a shared expert, and its counterpart in numpy.

    Each expert has a file of its own. All values are exact in bf16.
    """

    BLOCK = "model.layers.0.mlp"
    SCALE = 2.5

    def __init__(self, folder, shape: Shape, groups=1, kept=1):
        self.folder, self.shape, self.groups, self.kept = folder, shape, groups, kept
        self.random = np.random.default_rng(0)
        self.router = self._draw(shape.experts, shape.hidden)
        # Rows of one length make all experts equally likely.
        self.router = rounded(self.router / np.linalg.norm(self.router, axis=1)[:, None], "bf16")
        self.experts = [self._draw_expert() for _ in range(shape.experts)]
        self.shared = self._draw_expert()
        self.write()

    def _draw(self, *shape):
        return rounded(self.random.normal(size=shape) / math.sqrt(shape[-1]), "bf16")

    def _draw_expert(self):
        hidden, width = self.shape.hidden, self.shape.width
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return {name: self._draw(*shape) for name, shape in shapes.items()}

    def write(self):
        def named(prefix, expert):
            return {f"{self.BLOCK}.{prefix}.{n}_proj.weight": w for n, w in expert.items()}

        common = named("shared_experts", self.shared) | {
            f"{self.BLOCK}.gate.weight": self.router,
            f"{self.BLOCK}.gate.e_score_correction_bias": np.zeros(len(self.router), np.float32),
        }
        files = {"common.safetensors": common}
        for e, expert in enumerate(self.experts):
            files[f"expert-{e}.safetensors"] = named(f"experts.{e}", expert)
        self.folder.mkdir(exist_ok=True)
        for file, tensors in files.items():
            save_file(tensors, self.folder / file)
        index = {"weight_map": {name: file for file in files for name in files[file]}}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))
        write_deepseek_config(self.folder, self.shape, self.groups, self.kept)

    def _score(self, tokens):
        """Scores with those of rejected groups at 0, and each token's distance from a tie."""
        scores = sigmoid(tokens.astype(np.float64) @ self.router.T)
        margin = np.ones(len(tokens))
        if self.kept < self.groups:
            grouped = scores.reshape(len(tokens), self.groups, -1)
            sums = np.sort(grouped)[..., -2:].sum(axis=-1)
            margin = np.diff(np.sort(sums))[:, -self.kept]
            scores = (grouped * top_mask(sums, self.kept)[..., None]).reshape(scores.shape)
        return scores, np.minimum(margin, np.diff(np.sort(scores))[:, -self.shape.top_k])

    def route(self, tokens):
        """Whether each token chooses each expert."""
        return top_mask(self._score(tokens)[0], self.shape.top_k)

    def tokens(self, count):
        """Random tokens, none of them near a routing tie."""
        drawn = rounded(self.random.normal(size=(2 * count + 16, self.shape.hidden)), "bf16")
        clear = drawn[self._score(drawn)[1] > 5e-4]
        assert len(clear) >= count
        return clear[:count]

    def crowded_tokens(self, count):
        """Different tokens that all choose the last experts."""
        top_k = self.shape.top_k
        drawn = self.tokens(3 * count * math.comb(self.shape.experts, top_k))
        crowded = drawn[self.route(drawn)[:, -top_k:].all(axis=1)]
        assert len(crowded) >= count
        return crowded[:count]

    @staticmethod
    def _apply(expert, tokens):
        gate, up = (tokens.astype(np.float64) @ expert[name].T for name in ("gate", "up"))
        return (gate * sigmoid(gate) * up) @ expert["down"].T

    def combine(self, tokens, weights):
        """The routed part, given each token's weight for every expert."""
        results = (self._apply(expert, tokens) for expert in self.experts)
        return sum(weights[:, [e]] * result for e, result in enumerate(results))

    def expected(self, tokens):
        weights = self._score(tokens)[0] * self.route(tokens)
        weights *= self.SCALE / weights.sum(axis=1, keepdims=True)
        return self.combine(tokens, weights) + self._apply(self.shared, tokens)


def write_deepseek_config(folder, shape, groups=1, kept=1):
    config = shape.config(
        model_type="deepseek_v3",
        first_k_dense_replace=0,
        n_routed_experts=shape.experts,
        n_shared_experts=1,
        n_group=groups,
        topk_group=kept,
        routed_scaling_factor=Checkpoint.SCALE,
    )
    del config["num_experts"]
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    return path


def write_input(folder, tokens):
    """Returns the options that read `tokens`."""
    path = folder / "input.safetensors"
    save_file({"hidden_states": np.ascontiguousarray(tokens, np.float32)}, path)
    return ["--input", path]


def state_layer(run, checkpoint, *options):
    """Writes a checkpoint's layer as IR, and returns the arguments that run it on its weights."""
    path = run.folder / "stated.mlir"
    run(checkpoint, "--emit", "moe", "-o", path, *options)
    return [path, "--weights", checkpoint]
