"""A program that repeats forwards, so that the instance makes graphs of them.

Arguments: 0, 1, a folder, a module, and its fixture. Only the simulator can count the graphs.
"""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import c_api
from cuda_api import allocate, capture, cuda, download, driver, is_simulated, make, start, upload
from harness import FIXTURES, LIMITS, Case, assert_close

MAX_GRAPHS = 256
case = Case(FIXTURES / sys.argv[5])
tokens = case.input.astype(ml_dtypes.bfloat16)
start()
module = c_api.open_module(Path(sys.argv[4]))
instance = c_api.create_instance(module, device=0)
weight_bytes = c_api.get_info(module).weight_bytes
workspace_bytes = c_api.get_requirements(module, len(tokens)).workspace_bytes
stream, weights, x = make("StreamCreate", 0), allocate(weight_bytes), allocate(tokens.nbytes)
usual = {
    "stream": stream,
    "weights": weights,
    "workspace": allocate(workspace_bytes),
    "workspace_bytes": workspace_bytes,
    "inputs": (x,),
    "outputs": (allocate(tokens.nbytes),),
}
source = c_api.make("source_open", bytes(case.model))
c_api.load_weights(instance, source, weights.value, weight_bytes, case.layer)
upload(x, tokens)


def forward(count, **changes):
    c_api.forward(instance, tokens=count, **usual | changes)


def compute(count, as_graph, **changes):
    output = (usual | changes)["outputs"][0]
    upload(output, np.full_like(tokens[:count], np.nan))
    before = is_simulated and driver.countGraphLaunches()
    forward(count, **changes)
    assert not is_simulated or driver.countGraphLaunches() - before == as_graph
    return download(output, tokens[:count])


def repeat(count, is_first=False, **changes):
    """Only the first forward of some kernels on a stream is no graph."""
    first = compute(count, not is_first, **changes)
    for _ in range(2):
        assert np.array_equal(compute(count, True, **changes), first)
    return first


def check_each_argument_counts():
    # The largest count takes two rounds.
    results = {count: repeat(count, is_first=True) for count in (1, 3, len(tokens))}
    for count, result in results.items():
        assert_close(result, case.expected[:count], LIMITS["bf16"])
    other, zeros = allocate(tokens.nbytes), allocate(weight_bytes)
    upload(other, tokens[::-1])
    upload(zeros, np.zeros(weight_bytes, np.uint8))
    assert_close(repeat(3, inputs=(other,)), case.expected[::-1][:3], LIMITS["bf16"])
    assert not repeat(3, weights=zeros).any()
    for change in (
        {"outputs": (allocate(tokens.nbytes),)},
        {"workspace": allocate(workspace_bytes)},
        {"stream": make("StreamCreate", 0), "is_first": True},
    ):
        assert np.array_equal(repeat(3, **change), results[3])
    upload(other, tokens)
    assert np.array_equal(compute(3, True, inputs=(other,)), results[3])


def check_new_arguments_share_a_graph():
    """Nothing waits here, so the graph changes while earlier launches of it are pending."""
    counts = [3, 4] * 8
    expected = {count: compute(count, True) for count in (3, 4)}
    before = is_simulated and driver.countExecutableGraphs()
    outputs = [allocate(tokens.nbytes) for _ in counts]
    for output in outputs:
        upload(output, np.zeros_like(tokens))
    for count, output in zip(counts, outputs, strict=True):
        forward(count, outputs=(output,))
    for count, output in zip(counts, outputs, strict=True):
        result = download(output, tokens)
        assert np.array_equal(result[:count], expected[count])
        assert not result[count:].any()
    assert not is_simulated or driver.countExecutableGraphs() == before


def check_capture_gets_the_kernels():
    expected, output = compute(3, True), usual["outputs"][0]
    upload(output, np.zeros_like(tokens))
    executable = capture(stream, forward, 3)
    assert not download(output, tokens).any()
    cuda("GraphLaunch", executable, stream)
    assert np.array_equal(download(output, tokens[:3]), expected)
    cuda("GraphExecDestroy", executable)


def check_graphs_are_bounded():
    """Nothing waits here, so a graph may be dropped while it runs."""
    expected, rows = compute(1, True), np.repeat(tokens[:1], MAX_GRAPHS + 8, 0)
    outputs = allocate(rows.nbytes)
    for row in range(len(rows)):
        for _ in range(2):
            forward(1, outputs=(outputs.value + row * rows[0].nbytes,))
    assert (download(outputs, rows) == expected).all()
    assert not is_simulated or driver.countExecutableGraphs() == MAX_GRAPHS


check_each_argument_counts()
check_new_arguments_share_a_graph()
check_capture_gets_the_kernels()
check_graphs_are_bounded()
c_api.library.moe_instance_destroy(instance)
assert not is_simulated or driver.countExecutableGraphs() == 0
print("done")
