"""Runs moe-run, and reads and writes the files that it takes."""

import json
import os
import re
import resource
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import SkipTest

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "test" / "Fixtures"
FIXTURE_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/case.json"))
# Files that earlier versions wrote for the gpt_oss fixture. Never regenerate them.
RECORDS = ROOT / "test" / "Execution" / "Inputs"
EXAMPLE = ROOT / "examples" / "layer.mlir"

BACKENDS = {
    "cpu": ["--target", "cpu"],
    # The kernel-level IR of the Hopper and of the plain GPU schedules, run on the CPU.
    "emulated": ["--target", "sm_90a", "--emulate"],
    "emulated-plain": ["--target", "sm_75", "--emulate"],
    # The whole GPU path, with test/Simulator in the driver's place.
    "simulated": ["--target", "cuda"],
    "simulated-plain": ["--target", "sm_75"],
    "cuda": ["--target", "cuda"],
    "cuda-plain": ["--target", "sm_75"],
}
# `simulated-plain` runs the same kernels as `emulated-plain`, further lowered. So the latter is
# only for tests that need large batches, many multiprocessors or threads that race.
USUAL_BACKENDS = [name for name in BACKENDS if name != "emulated-plain"]
# The targets with tensor cores. `simulated-sm_80` and the like are back ends too, and so is
# `cuda-mma`: the GPU with `mma.sync`, which on Hopper means sm_89.
CAPABILITIES = {"sm_80": 80, "sm_86": 86, "sm_89": 89, "sm_90a": 90, "sm_100": 100, "sm_120": 120}
MMA_TARGETS = [name for name in CAPABILITIES if name != "sm_90a"]
WITHOUT_FP8 = ["sm_80", "sm_86", "sm_100"]
# For tests that name it as their back end.
REFERENCE = {"reference": ["--target", "reference"]}

DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
# On the relative L2 error.
LIMITS = {"bf16": 1.5e-2, "f16": 1.5e-2, "f32": 1e-4, "int8": 2.5e-2, "e4m3": 6e-2}

# A kernel that waits on the wrong barrier never returns.
DEADLINE_SECONDS = 300

# A child's peak starts from its parent's, so the parent has to be a small, fresh process.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime, file=sys.stderr)
sys.exit(status)
"""


def needs_gpu(backend):
    return backend.startswith("cuda")


def assemble_ptx(ptxas, ptx, arch, *options):
    """Returns the path of the cubin, if ptxas has no complaint and spills no register."""
    cubin = ptx.with_suffix(".cubin")
    result = subprocess.run(
        [ptxas, "-v", f"-arch={arch}", ptx, "-o", cubin, *options],
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
        # As moe-run starts it: huge pages save it time.
        env=os.environ
        | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000"},
    )
    log = result.stdout + result.stderr
    assert result.returncode == 0, log
    # These remarks mean that ptxas serialised the wgmma or ignored a register budget.
    # They are not warnings, so no flag makes them fail.
    assert not re.search(r"\bC75\d\d\b", log), log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    return cubin


def rounded(values, dtype):
    """The nearest values that `dtype` holds, as float32."""
    return np.asarray(values, np.float32).astype(DTYPES[dtype]).astype(np.float32)


def assert_close(actual, expected, limit):
    """Bounds the error of the whole batch, and of each token so that one bad row shows."""
    assert actual.shape == expected.shape
    difference = actual.astype(np.float64) - expected
    assert np.linalg.norm(difference) <= limit * np.linalg.norm(expected)
    norms = np.linalg.norm(expected, axis=-1)
    wrong = np.linalg.norm(difference, axis=-1) > 3 * limit * np.maximum(norms, norms.mean())
    assert not wrong.any(), f"wrong tokens: {np.flatnonzero(wrong)}"


@dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    experts: int
    top_k: int

    def __str__(self):
        return f"H{self.hidden}-I{self.width}-E{self.experts}-k{self.top_k}"

    def config(self, **overrides):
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
        } | overrides

    def write_config(self, folder, **overrides):
        path = folder / "config.json"
        path.write_text(json.dumps(self.config(**overrides)))
        return path

    def tensor_shapes(self, layer=0):
        """The names and shapes of one layer's tensors in a checkpoint."""
        block = f"model.layers.{layer}.mlp"
        shapes = {f"{block}.gate.weight": (self.experts, self.hidden)}
        for e in range(self.experts):
            shapes[f"{block}.experts.{e}.gate_proj.weight"] = (self.width, self.hidden)
            shapes[f"{block}.experts.{e}.up_proj.weight"] = (self.width, self.hidden)
            shapes[f"{block}.experts.{e}.down_proj.weight"] = (self.hidden, self.width)
        return shapes


# The layers that performance is measured on.
GRID = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "deepseek-v3-tp8": Shape(7168, 256, 256, 8),
    "qwen3-next-80b": Shape(2048, 512, 512, 10),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
}
GRID_TOKENS = [1, 16, 128, 1024, 8192]


class Case:
    """A checkpoint with an input and the output that transformers gives for it."""

    def __init__(self, folder):
        self.model = folder / "model"
        self.layer = json.loads((folder / "case.json").read_text())["layer"]
        self.input_file = folder / "input.safetensors"
        self.input = load_file(self.input_file)["hidden_states"].astype(np.float32)
        self.expected = load_file(folder / "expected.safetensors")["output"]
        self.args = [self.model, "--layer", self.layer, "--input", self.input_file]


@dataclass
class MoeRun:
    """Starts moe-run with `options` added, keeping its files in `folder`."""

    binary: Path
    folder: Path
    options: tuple = ()
    environment: dict | None = None
    # The target that every forward has to report, so that no other path can stand in for it.
    target: str | None = None

    def command(self, *args):
        return [str(arg) for arg in (self.binary, *args, *self.options)]

    def __call__(self, *args, status=0, launcher=(), limits=None):
        """`limits` holds resource limits for the process."""

        def set_limits():
            for kind, value in limits.items():
                resource.setrlimit(kind, (value, value))

        command = [*launcher, *self.command(*args)]
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
            env=self.environment,
            preexec_fn=set_limits if limits else None,
        )
        assert result.returncode == status, f"{' '.join(command)}\n{result.stdout}{result.stderr}"
        if self.target and status == 0 and not {"--emit", "--balance"} & set(command):
            self.assert_target(result.stdout)
        return result

    def assert_target(self, printed):
        """Takes the summary or the JSON report."""
        assert re.search(rf', target {self.target},|"target": ?"{self.target}"', printed), printed
        assert not re.search(r'no device|"emulated": ?true', printed), printed

    def measure(self, *args, status=0):
        """Returns the process's result, its peak memory in bytes and its CPU time."""
        result = self(*args, status=status, launcher=[sys.executable, "-c", MEASURE])
        peak, seconds = result.stderr.split()[-2:]
        return result, int(peak), float(seconds)

    def refuse(self, *args, **settings):
        """Expects exit status 1, and returns the message."""
        return self(*args, status=1, **settings).stderr

    def report(self, *args):
        return json.loads(self(*args, "--json").stdout)

    def output(self, *args):
        """The output tensor, in the type that it was stored in."""
        path = self.folder / "output.safetensors"
        path.unlink(missing_ok=True)
        self(*args, "--output", path)
        return load_file(path)["output"]

    def apply(self, tokens, *args):
        """The output for `tokens`, as float32."""
        path = self.folder / "input.safetensors"
        save_file({"hidden_states": np.ascontiguousarray(tokens, np.float32)}, path)
        return self.output(*args, "--input", path).astype(np.float32)

    def skip_without_fp8(self):
        if {self.target, *self.options} & set(WITHOUT_FP8):
            raise SkipTest("this target rounds no activation to fp8")

    def reference(self):
        return MoeRun(self.binary, self.folder, REFERENCE["reference"])

    def get_limit(self, *args, dtype):
        """The limit for the narrowest type that the layer's activations have."""
        layer = MoeRun(self.binary, self.folder)(*args, "--dtype", dtype, "--emit", "moe").stdout
        return max(LIMITS[name] for name in [dtype, *re.findall(r"inputs <codes = (\w+)", layer)])

    def check(self, model, counts, *args, dtype="bf16", limit=None):
        """Compares random batches of `counts` tokens with the reference, and returns the report."""
        tokens = ",".join(map(str, counts))
        report = self.report(model, "--dtype", dtype, "--tokens", tokens, "--check", *args)
        assert [run["tokens"] for run in report["runs"]] == list(counts)
        checks = [run["check"] for run in report["runs"]]
        for count, check in zip(counts, checks, strict=True):
            assert check["passed"], f"{count} tokens: {check}"
            assert check["error"] <= (limit or LIMITS[dtype]), f"{count} tokens: {check}"
        # Tokens near a routing tie are excused, which must not hollow out the check.
        assert sum(c["tokens"] for c in checks) > sum(c["near_ties"] for c in checks)
        return report


def write_layer(folder, body, weights, *, types, dtype):
    """Writes a layer in the moe dialect, and returns the arguments that run it.

    `body` computes `%y` from `%x`, both of type `!tokens`, and can use the aliases in `types`.
    Vectors among the weights stay in f32.
    """
    lines = [f"!{name} = {type}" for name, type in types.items()]
    for name, values in weights.items():
        dimensions = "x".join(map(str, values.shape))
        element = dtype if values.ndim > 1 else "f32"
        lines.append(f"moe.weight @{name} : tensor<{dimensions}x{element}>")
    lines += ["func.func @layer(%x: !tokens) -> !tokens {", body, "return %y : !tokens", "}"]
    (folder / "layer.mlir").write_text("\n".join(lines))
    stored = {name: np.ascontiguousarray(values, np.float32) for name, values in weights.items()}
    save_file(stored, folder / "weights.safetensors")
    return [folder / "layer.mlir", "--weights", folder / "weights.safetensors"]


def layer_types(shape, dtype):
    return {
        "tokens": f"tensor<?x{shape.hidden}x{dtype}>",
        "logits": f"tensor<?x{shape.experts}xf32>",
        "ids": f"tensor<?x{shape.top_k}xi32>",
        "weights": f"tensor<?x{shape.top_k}xf32>",
        "rows": f"!moe.rows<{shape.experts}, {shape.hidden}x{dtype}>",
        "hidden": f"!moe.rows<{shape.experts}, {shape.width}x{dtype}>",
    }


def sigmoid(values):
    return 0.5 + 0.5 * np.tanh(np.asarray(values, np.float64) / 2)


def softmax(values):
    powers = np.exp(np.asarray(values, np.float64) - np.max(values, axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def top_mask(values, count):
    """Marks the `count` largest values of each row; the lower index wins a tie."""
    order = np.argsort(-values, axis=-1, kind="stable")
    return np.argsort(order, axis=-1) < count
