"""Checkpoints give the output that transformers gives."""

import subprocess

import pytest

from harness import (
    DEADLINE_SECONDS,
    DTYPES,
    FIXTURE_NAMES,
    FIXTURES,
    LIMITS,
    Case,
    assert_close,
)

EXTERNAL_NAMES = [
    "mixtral",
    "qwen3_moe",
    "qwen3_moe-fused",
    "deepseek_v3",
    "deepseek_v3-negative-bias",
]


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_reference(moe_run, name):
    """Every --check relies on this."""
    case = Case(FIXTURES / name)
    output = moe_run.output(*case.args, "--target", "reference", "--dtype", "f32")
    assert_close(output, case.expected, 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_fixture(run, name, dtype):
    case = Case(FIXTURES / name)
    output = run.output(*case.args, "--dtype", dtype)
    assert output.dtype == DTYPES[dtype]
    assert_close(output, case.expected, LIMITS[dtype])


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("name", EXTERNAL_NAMES)
def test_external_case(run, pytestconfig, name, dtype):
    folder = pytestconfig.getoption("--cases") / name
    if not folder.is_dir():
        pytest.skip("no external cases (see --cases)")
    case = Case(folder)
    assert_close(run.output(*case.args, "--dtype", dtype), case.expected, LIMITS[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_memcheck(cuda, cuda_tool, name, dtype):
    command = [cuda_tool("compute-sanitizer"), "--tool", "memcheck", "--error-exitcode", "9"]
    command += cuda.command(*Case(FIXTURES / name).args, "--dtype", dtype, "--check")
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    log = result.stdout + result.stderr
    assert result.returncode == 0, log
    assert "ERROR SUMMARY: 0 errors" in log
