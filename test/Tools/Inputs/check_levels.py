"""Runs a pipeline one pass to a process, checking that each level survives as text."""

import argparse
import difflib
import re
import subprocess
import sys


def moe_opt(text: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["moe-opt", *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[:4000]}")
    return result


def expect_equal(expected: str, actual: str, what: str) -> None:
    if expected != actual:
        lines = difflib.unified_diff(expected.splitlines(), actual.splitlines(), lineterm="")
        sys.exit(f"{what}:\n" + "\n".join(list(lines)[:40]))


def list_passes(dump: str) -> list[str]:
    """Splits the output of --dump-pass-pipeline, keeping each pass's options."""
    body = dump[dump.index("(") + 1 : dump.rindex(")")]
    return [match[0] for match in re.finditer(r"[\w-]+(\{.*\})?", body)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", help="its name and options, without the dashes")
    flag = "--" + parser.parse_args().pipeline

    text = sys.stdin.read()
    whole = moe_opt(text, flag, "--dump-pass-pipeline")
    for step in list_passes(whole.stderr):
        text = moe_opt(text, f"--pass-pipeline=builtin.module({step})").stdout
        expect_equal(text, moe_opt(text).stdout, f"parsing changes the output of {step}")
        print(step)
    expect_equal(whole.stdout, text, "separate passes differ from the pipeline")


if __name__ == "__main__":
    main()
