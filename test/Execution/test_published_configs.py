"""Configurations from outside get their own format, and tensor cores for their experts."""

import re

import pytest


def pytest_generate_tests(metafunc):
    folder = metafunc.config.getoption("--configs")
    configs = [pytest.param(None, marks=pytest.mark.skip("no configurations (see --configs)"))]
    if folder is not None:
        found = sorted(folder.glob("*/config.json"))
        assert found, f"--configs: no folder in {folder} has a config.json"
        configs = [pytest.param(path, id=path.parent.name) for path in found]
    metafunc.parametrize("config", configs)


def test_config(moe_run, config):
    stated = "".join(path.read_text() for path in config.parent.glob("*config.json"))
    up = re.search(r"moe.weight @up .*", moe_run(config, "--emit", "moe").stdout)[0]
    assert ("quantized" in up) == bool(re.search(r'"quant_(method|algo)": "', stated))
    assert ("f8E4M3FN, group = 16" in up) == ("NVFP4" in stated)
    [run] = moe_run.report(config, "--target", "sm_90a", "--tokens", 16)["runs"]
    assert {kernel["unit"] for kernel in run["kernels"]} - {None} <= {"wgmma", "mma"}
