"""Calls moe-run, and turns its report into outcomes."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.results import Outcome
from bench.suites import Job

# As many as are checked of a peer's output.
CHECKED_TOKENS = 64


def check_program(program: Path) -> None:
    if not (program.is_file() and os.access(program, os.X_OK)):
        raise BenchError(f"{program} is not a program; build moe-run, or give --moe-run")


def _find_cause(result: "subprocess.CompletedProcess[str]") -> str:
    errors = re.sub(r"(?m)^moe-run: (note: .*|error: )", "", result.stderr)
    return " ".join(errors.split()) or f"status {result.returncode}"


def report_on_config(
    program: Path, config: dict[str, object], options: list[str], subject: str, target: str = "cuda"
) -> Any:
    """Runs a configuration with random weights on the GPU, and returns the report.

    `subject` names the run in an error, as the options can take kilobytes.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        command = [str(program), str(path), "--target", target, "--json", *options]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BenchError(f"moe-run failed on {subject}: {_find_cause(result)}")
    return json.loads(result.stdout)


def _judge(runs: list[dict[str, Any]]) -> Outcome:
    """The first schedule gives the time, since the best of several would be tuning."""
    first = runs[0]
    outcome: Outcome = {
        "status": "ok",
        "us": first["bench"]["median_us"],
        "error": first["check"]["error"],
        "runs": runs,
    }
    for run in runs:
        if not run["check"]["passed"]:
            outcome["status"] = "wrong"
            total, worst = (run["check"][key] for key in ("error", "worst_token_error"))
            outcome["reason"] = f"--check found a relative error of {total}, and {worst} in a token"
    return outcome


@dataclass(frozen=True)
class MoeRun:
    program: Path
    arguments: list[str]
    target: str | None = None

    def measure(self, job: Job, model: Path, pool: Path) -> dict[int, Outcome]:
        """An outcome for each of the job's token counts."""
        command = [str(self.program), str(model), "--input", str(pool)]
        command += ["--target", self.target or job.device]
        command += ["--tokens", ",".join(map(str, job.tokens)), "--bench", "--check", "--json"]
        command += ["--check-tokens", str(CHECKED_TOKENS), *job.format.options]
        result = subprocess.run(
            [*command, *self.arguments], capture_output=True, text=True, check=False
        )
        # A failed check gives both a report and status 1.
        runs = json.loads(result.stdout)["runs"] if result.stdout else []
        if result.returncode != 0 and all(run["check"]["passed"] for run in runs):
            reason = _find_cause(result)
            return {count: {"status": "failed", "reason": reason} for count in job.tokens}
        return {
            count: _judge([run for run in runs if run["tokens"] == count]) for count in job.tokens
        }
