#!/usr/bin/env python3
"""Checks and times layers of published shapes with moe-run, and prints a table.

Arguments after `--` go to moe-run, so `-- --schedule A --schedule B` compares schedules.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# Hidden size, expert width, experts, and experts for each token.
SHAPES = {
    "qwen3-30b": (2048, 768, 128, 8),
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "deepseek-v3-tp8": (7168, 256, 256, 8),
    "qwen3-next": (2048, 512, 512, 10),
    "gpt-oss-20b": (2880, 2880, 32, 4),
}


def make_config(shape: str) -> dict[str, Any]:
    """Every shape gets softmax routing and SwiGLU, and no shared expert."""
    hidden, width, experts, top_k = SHAPES[shape]
    return {
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "hidden_size": hidden,
        "moe_intermediate_size": width,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "norm_topk_prob": True,
    }


def measure(moe_run: Path, shape: str, arguments: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(make_config(shape)))
        command = [str(moe_run), str(config), "--bench", "--json", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{shape}: {result.stderr}")
    report: dict[str, Any] = json.loads(result.stdout)
    return report


def format_row(shape: str, run: dict[str, Any]) -> str:
    bench = run["bench"]
    cells = [
        shape,
        str(run["tokens"]),
        f"{bench['median_us']:.1f}",
        f"{bench['floor_us']:.1f}",
        f"{run['check']['error']:.1e}" if "check" in run else "",
        " + ".join(f"{kernel['us']:.1f}" for kernel in run["kernels"]),
        run["forced"] or "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_tool = Path(__file__).resolve().parents[1] / "build/bin/moe-run"
    parser.add_argument("--moe-run", type=Path, default=default_tool)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: all")
    parser.add_argument("--tokens", default="1,16,128,1024,8192")
    parser.add_argument("--no-check", action="store_true", help="skip the reference")
    parser.add_argument("--json", type=Path, help="also write moe-run's reports here")
    parser.add_argument("extra", nargs="*", help="further arguments for moe-run")
    options = parser.parse_args()

    arguments = ["--tokens", options.tokens, *options.extra]
    if not options.no_check:
        arguments.append("--check")
    print("| Shape | Tokens | µs | Floor | Error | µs by kernel | Forced |")
    print("|---|---|---|---|---|---|---|")
    reports = {}
    for shape in options.shape or SHAPES:
        reports[shape] = measure(options.moe_run, shape, arguments)
        for run in reports[shape]["runs"]:
            print(format_row(shape, run), flush=True)
    if options.json:
        options.json.write_text(json.dumps(reports, indent=1))


if __name__ == "__main__":
    main()
