"""Tensors that each format's own library packed give what that library decodes them to."""

import re
import shutil

import pytest

from harness import FIXTURES, LIMITS, WITHOUT_FP8, Case, assert_close

FOLDER = FIXTURES / "quantised"
NAMES = sorted(path.name for path in FOLDER.iterdir())


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("name", NAMES)
def test_decodes_as_its_library_does(run, name):
    stored = Case(FOLDER / name)
    assert_close(run.output(*stored.args, "--dtype", "f32"), stored.expected, 1e-5)


@pytest.mark.parametrize("backend", ["simulated", "simulated-sm_80", "cuda", "cuda-mma"])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(run, name):
    stored = Case(FOLDER / name)
    limit = run.get_limit(stored.model, dtype="bf16")
    if run.target in WITHOUT_FP8 and "int8" not in name:
        limit = LIMITS["bf16"]
    assert_close(run.output(*stored.args, "--dtype", "bf16"), stored.expected, limit)


@pytest.mark.parametrize("name", NAMES)
def test_lone_config_gives_the_checkpoints_formats(moe_run, tmp_path, name):
    stored = Case(FOLDER / name)
    for path in stored.model.glob("*config.json"):
        shutil.copy(path, tmp_path)
    whole, lone = (
        re.findall(r"quantized <.*>", moe_run(model, "--layer", stored.layer, "--emit=moe").stdout)
        for model in (stored.model, tmp_path / "config.json")
    )
    assert whole
    assert lone == whole
