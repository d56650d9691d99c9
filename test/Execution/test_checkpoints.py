"""Checkpoints give the output that transformers gives."""

import itertools

import pytest

from harness import (
    DTYPES,
    FIXTURE_NAMES,
    FIXTURES,
    LIMITS,
    USUAL_BACKENDS,
    Case,
    assert_close,
)
from sharded import case, plan

# These vary the shapes and the stored types. The other families add little to their kernels.
BASIC_NAMES = [
    name for name in FIXTURE_NAMES if name.split("-")[0] in ("mixtral", "qwen3_moe", "deepseek_v3")
]
FAMILY_NAMES = [name for name in FIXTURE_NAMES if name not in BASIC_NAMES]


FEW_RUNS = [
    ("cpu", "f32"),
    ("simulated", "bf16"),
    ("simulated-sm_86", "bf16"),
    ("simulated-plain", "bf16"),
    ("cuda", "bf16"),
    ("cuda", "f32"),
    ("cuda-plain", "bf16"),
]


def pytest_generate_tests(metafunc):
    if "external" not in metafunc.fixturenames:
        return
    folder = metafunc.config.getoption("--cases")
    if folder is None:
        cases = [pytest.param(None, marks=pytest.mark.skip("no external cases (see --cases)"))]
    else:
        found = sorted(folder.glob("*/case.json"))
        assert found, f"--cases: no folder in {folder} has a case.json"
        cases = [pytest.param(path.parent, id=path.parent.name) for path in found]
    metafunc.parametrize("external", cases)


def assert_matches(run, folder, dtype, *options):
    stored = Case(folder)
    output = run.output(*stored.args, "--dtype", dtype, *options)
    assert output.dtype == DTYPES[dtype]
    limit = LIMITS[dtype]
    if any("quant" in path.read_text() for path in stored.model.glob("*config.json")):
        limit = run.get_limit(stored.model, "--layer", stored.layer, dtype=dtype)
        # As for --check, static scales of int8 have the limit of e4m3.
        layer = run(stored.model, "--layer", stored.layer, "--dtype", dtype, "--emit", "moe")
        limit = LIMITS["e4m3"] if "int8, scale = static" in layer.stdout else limit
    assert_close(output, stored.expected, limit)


@pytest.mark.quick
@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_reference(moe_run, name):
    """Every --check relies on this."""
    stored = Case(FIXTURES / name)
    output = moe_run.output(*stored.args, "--target", "reference", "--dtype", "f32")
    assert_close(output, stored.expected, 1e-5)


def list_basic_runs():
    """Every fixture runs in every type on the CPU and on Hopper. The other back ends share their
    loader, so they take f16 and f32 on just one aligned shape and one odd one."""
    for backend, name, dtype in itertools.product(USUAL_BACKENDS, BASIC_NAMES, DTYPES):
        takes_all = backend in ("cpu", "simulated", "cuda")
        if takes_all or dtype == "bf16" or name in ("deepseek_v3", "qwen3_moe-odd"):
            yield backend, name, dtype


@pytest.mark.parametrize(("backend", "name", "dtype"), list(list_basic_runs()))
def test_fixture(run, name, dtype):
    assert_matches(run, FIXTURES / name, dtype)


@pytest.mark.quick
@pytest.mark.parametrize(("backend", "dtype"), FEW_RUNS)
@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_family(run, name, dtype):
    assert_matches(run, FIXTURES / name, dtype)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", "bf16"), ("simulated", "bf16"), ("cuda", "bf16"), ("cuda", "f32")],
)
def test_external_case(run, external, dtype):
    assert_matches(run, external, dtype)


@pytest.mark.parametrize(("backend", "dtype"), [case("cpu", "f32"), case("cuda", "bf16")])
@pytest.mark.parametrize(("tp", "ep", "dispatcher"), [(2, 1, "local"), (1, 2, "all-to-all")])
def test_sharded_external_case(run, external, dtype, tp, ep, dispatcher):
    assert_matches(run, external, dtype, *plan(tp, ep, dispatcher))
