"""Which target a GPU gets, what it refuses, and which device the schedules are chosen for."""

import re

import pytest

from harness import CAPABILITIES, GRID, Shape

SMALL = Shape(32, 16, 4, 2)
simulated = pytest.mark.parametrize("backend", ["simulated"])


def become(run, capability, target="cuda"):
    run.environment["MOE_SIMULATOR_CAPABILITY"] = str(capability)
    run.options, run.target = ["--target", target], None
    return run


def get_target(text):
    return re.search(r"#moe.target<(.*?)>", text)[1]


@pytest.mark.quick
@simulated
@pytest.mark.parametrize(("target", "capability"), [*CAPABILITIES.items(), ("sm_120", 130)])
def test_a_gpu_gets_the_best_that_it_runs(run, tmp_path, target, capability):
    report = become(run, capability, "auto").check(SMALL.write_config(tmp_path), [5])
    assert report["target"] == target
    assert "fma" not in [kernel["unit"] for kernel in report["runs"][0]["kernels"]]


@simulated
@pytest.mark.parametrize(("capability", "target"), [(90, "sm_80"), (120, "sm_89"), (100, "sm_86")])
def test_later_gpus_run_earlier_code(run, tmp_path, capability, target):
    report = become(run, capability, target).check(SMALL.write_config(tmp_path), [5])
    assert report["target"] == target


@simulated
@pytest.mark.parametrize(
    ("capability", "target", "cause"),
    [
        (80, "sm_89", "compiled for sm_89, which PTX simulator cannot run"),
        (100, "sm_90a", "compiled for sm_90a, which PTX simulator cannot run"),
        (89, "sm_80", "a block needs 147456 bytes of shared memory, and gets 101376"),
    ],
)
def test_code_that_a_gpu_cannot_run_is_refused(run, tmp_path, capability, target, cause):
    schedule = "rows=128 columns=256 tile_k=64 stages=3 dynamic_scheduler=0"
    options = ["--check", "--compression", "never"] + ["--schedule", schedule] * (capability == 89)
    assert cause in become(run, capability, target).refuse(SMALL.write_config(tmp_path), *options)


@simulated
def test_an_unknown_gpu_tells_its_own_rates(run, tmp_path):
    text = become(run, 130)(SMALL.write_config(tmp_path), "--emit", "tile").stdout
    assert get_target(text) == (
        "arch = sm_120, processors = 3, mhz = 2000, memory_gbps = 64, l2_bytes = 4194304"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("sm_89", "arch = sm_89, processors = 142"),
        ("sm_89 --multiprocessors 128", 'arch = sm_89, processors = 128, device = "rtx-4090"'),
        ("sm_89 --multiprocessors 58", "arch = sm_89, processors = 58"),
        ("sm_80 --machine h100", 'arch = sm_80, processors = 132, device = "h100"'),
    ],
)
def test_the_device_to_compile_for(moe_run, tmp_path, options, expected):
    result = moe_run(SMALL.write_config(tmp_path), "--target", *options.split(), "--emit", "tile")
    assert get_target(result.stdout) == expected


def test_the_schedules_follow_the_rates(moe_run, tmp_path):
    """An RTX 3090 has nearly an A10's multiprocessors, but a third of its arithmetic for a byte."""
    args = [GRID["qwen3-30b"].write_config(tmp_path), "--target", "sm_86", "--emit", "tile"]
    texts = [
        moe_run(*args, "--multiprocessors", 72, "--machine", name).stdout
        for name in ("a10", "rtx-3090")
    ]
    first, second = (re.findall(r"#gemm.sm80<.*?>", text) for text in texts)
    assert first != second
