"""One rank of a program that has its own CUDA context, stream, memory and NCCL communicator.

Arguments: rank, ranks, a folder to meet in, a module, its fixture, a link (`nccl`,
`nonblocking_nccl` or `all_gather`), and any further check.
"""

import ctypes
import itertools
import os
import re
import sys
import time
from ctypes import byref, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import c_api
from cuda_api import (
    NON_BLOCKING,
    allocate,
    capture,
    count_work,
    cuda,
    download,
    is_simulated,
    make,
    make_green_context,
    start,
    upload,
)
from harness import FIXTURES, LIMITS, Case, assert_close
from moe_mlir import Options, _deployment
from moe_mlir._compiler import send_request

rank, size = int(sys.argv[1]), int(sys.argv[2])
folder, module_path, case = Path(sys.argv[3]), Path(sys.argv[4]), Case(FIXTURES / sys.argv[5])
link = sys.argv[6]
meetings = itertools.count()


class NcclId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class NcclConfig(ctypes.Structure):
    """As NCCL 2.14 had it, which later versions accept."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
        ("unset", ctypes.c_int),
    )


def list_nccl_variables():
    """Those that a shared GPU needs, from the C library, as os.environ is a copy."""
    needed = re.compile(rb"NCCL_(HOSTID|NET|SOCKET_IFNAME|[A-Z]+_(EN|DIS)ABLE)=")
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    return set(filter(needed.match, itertools.takewhile(bool, entries)))


def gather(own):
    meeting = next(meetings)
    (folder / f"draft-{rank}").write_bytes(own)
    (folder / f"draft-{rank}").rename(folder / f"{meeting}-{rank}")
    paths = [folder / f"{meeting}-{other}" for other in range(size)]
    while not all(path.exists() for path in paths):
        time.sleep(0.002)
    return b"".join(path.read_bytes() for path in paths)


@c_api.Gather
def gather_for_library(_, own, into, count):
    ctypes.memmove(into, gather(ctypes.string_at(own, count)), size * count)
    return 0


def start_nccl():
    # The ranks share a GPU, which NCCL allows only between hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    for name, value in [
        ("IB_DISABLE", 1),
        ("MNNVL_ENABLE", 0),
        ("NVLS_ENABLE", 0),
        ("RAS_ENABLE", 0),
    ]:
        os.environ[f"NCCL_{name}"] = str(value)
    nccl, unique, communicator = ctypes.CDLL("libnccl.so.2"), NcclId(), c_void_p()
    assert rank > 0 or nccl.ncclGetUniqueId(byref(unique)) == 0
    unique = NcclId.from_buffer_copy(gather(bytes(unique)))
    arguments = byref(communicator), size, unique, rank
    if link == "nccl":
        assert nccl.ncclCommInitRank(*arguments) == 0
    else:
        # The library gets it while it is still connecting.
        config, in_progress = NcclConfig(24, 0xCAFEBEEF, 21400, 0, -(2**31)), 7
        assert nccl.ncclCommInitRankConfig(*arguments, byref(config)) in (0, in_progress)
    return nccl, communicator


context = start()
stream = make("StreamCreate", 0)
options = {"device": 0, "rank": rank}
if size > 1 and link.endswith("nccl"):
    nccl, options["nccl_comm"] = start_nccl()
elif size > 1:
    options["all_gather"] = gather_for_library

module = c_api.open_module(module_path)
info = c_api.get_info(module)
source = c_api.make("source_open", bytes(case.model))
buffers = []


def reserve(count):
    buffers.append(allocate(count))
    return buffers[-1]


class Batch:
    """This rank's part of a batch that two ranks would split into `shares`."""

    def __init__(self, *shares):
        self.rows, self.most = np.arange(sum(shares)), sum(shares)
        if info.splits_tokens:
            self.rows, self.most = np.split(self.rows, shares[:1])[rank], max(shares)
        self.needs = c_api.get_requirements(module, self.most)
        self.blank = np.full((len(self.rows), case.input.shape[1]), np.nan, ml_dtypes.bfloat16)
        self.x, self.y = (reserve(self.blank.nbytes) if len(self.rows) else None for _ in "xy")
        self.workspace = reserve(self.needs.workspace_bytes)
        self.give(0)

    def give(self, turn):
        chosen = (self.rows + turn) % len(case.input)
        self.expected = case.expected[chosen]
        if self.x:
            upload(self.x, case.input[chosen].astype(ml_dtypes.bfloat16))
            upload(self.y, self.blank)

    def forward(self, on=stream):
        c_api.forward(
            instance,
            stream=on,
            tokens=len(self.rows),
            group_tokens=self.most,
            weights=weights,
            workspace=self.workspace,
            workspace_bytes=self.needs.workspace_bytes,
            inputs=(self.x,),
            outputs=(self.y,),
        )

    def check(self):
        if self.y:
            assert_close(download(self.y, self.blank), self.expected, LIMITS["bf16"])


def check_replay(batch, graph, turn):
    batch.give(turn)
    cuda("GraphLaunch", graph, stream)
    batch.check()


def check_alternating_graphs():
    """In the second, rank 0 has no tokens and no buffers. Direct forwards come between."""
    batches = Batch(5, 2), Batch(0, 1)
    graphs = [capture(stream, batch.forward) for batch in batches]
    for turn in range(3 if is_simulated else 200):
        for batch, graph in zip(batches, graphs, strict=True):
            check_replay(batch, graph, turn)
        if turn % 3 == 1:
            batches[0].give(turn + 9)
            batches[0].forward()
            batches[0].check()
    wait()
    for graph in graphs:
        cuda("GraphExecDestroy", graph)


def check_refused_capture(count=3):
    """The largest count decides, so the rank with one token is refused too."""
    batch = Batch(count, 1)
    assert not batch.needs.capturable
    filled = np.full(batch.needs.workspace_bytes, 0xA5, np.uint8)
    upload(batch.workspace, filled)
    graph = capture(stream, c_api.refuses, c_api.INVALID_ARGUMENT, "--capturable", batch.forward)
    cuda("GraphLaunch", graph, stream)
    assert np.isnan(download(batch.y, batch.blank)).all()
    assert np.array_equal(download(batch.workspace, filled), filled)
    cuda("GraphExecDestroy", graph)
    batch.forward()
    batch.check()


def check_refused_count():
    assert usual.needs.capturable
    check_refused_capture(257)


def check_exit_with_a_live_graph():
    batch = Batch(5, 2)
    check_replay(batch, capture(stream, batch.forward), 1)
    gather(b"")
    print("done")
    sys.exit()


def check_green_context():
    """NCCL's work stays in it too, but only the simulator can tell."""
    green, _ = make_green_context()
    own, batch = make("GreenCtxStreamCreate", green, NON_BLOCKING, 0), Batch(5, 2)
    before = is_simulated and count_work(context)
    for turn in range(1 if is_simulated else 3):
        batch.give(turn)
        wait()
        batch.forward(own)
        cuda("StreamSynchronize", own)
        batch.check()
    assert not is_simulated or count_work(context) == before
    cuda("CtxSetCurrent", make("CtxFromGreenCtx", green))
    c_api.refuses(c_api.DEVICE_ERROR, "create a stream in the green context", batch.forward, None)
    cuda("CtxSetCurrent", context)


def check_two_streams():
    """The forwards share peer memory, so each must wait for the one before."""
    batches = Batch(5, 2), Batch(1, 3)
    streams = [make("StreamCreate", NON_BLOCKING) for _ in batches]
    for turn in range(1 if is_simulated else 20):
        for batch in batches:
            batch.give(turn + 1)
        wait()
        for batch, own in zip(batches, streams, strict=True):
            batch.forward(own)
        cuda("StreamSynchronize", streams[-1])
        for batch in batches:
            batch.check()


def check_refused_peer_memory():
    message = "without peer access, compile the module with --no-peer-memory"
    c_api.refuses(c_api.DEVICE_ERROR, message, c_api.create_instance, module, **options)


def check_python_without_peer_access():
    """torch cannot use the simulator, so a stand-in describes the GPU and the group."""
    unknown = ["L2_cache_size", "clock_rate", "memory_clock_rate", "memory_bus_width"]
    gpu = SimpleNamespace(major=9, minor=0, multi_processor_count=3, **dict.fromkeys(unknown, 0))
    gpu.shared_memory_per_multiprocessor = 233472
    answers = {"device_count.return_value": 1, "get_device_properties.return_value": gpu}
    sys.modules["torch"] = mock.Mock(cuda=mock.Mock(**answers))
    ranks = mock.Mock(rank=rank, size=size, gather=gather, describe=lambda: {"ranks": size})
    options, written = Options(token_layout="split", chunk_tokens=1), []

    def send_and_watch(request, folder):
        reply = send_request(request, folder)
        written.append((request["sharding"]["peer-memory"], Path(request["output"]).exists()))
        return reply

    with mock.patch.object(_deployment, "send_request", send_and_watch):
        for _ in range(2):
            deployment = _deployment.Deployment(0, None, options)
            deployment._ranks = ranks
            deployment.compile({"checkpoint": str(case.model)})
    assert written == [(True, True), (False, True), (False, False)]


def wait():
    """A copy waits for the stream."""
    download(weights, np.zeros(1, np.uint8))


weights, usual = reserve(info.weight_bytes), Batch(30, 13)
# The library must neither need this thread's context nor leave its own behind.
cuda("CtxSetCurrent", None)
variables = list_nccl_variables()
if sys.argv[7:] in (["refused_peer_memory"], ["python_without_peer_access"]):
    # These need no instance.
    globals()[f"check_{sys.argv[7]}"]()
    print("done")
    sys.exit()
instance = c_api.create_instance(module, **options)
assert list_nccl_variables() == variables
c_api.load_weights(instance, source, weights.value, info.weight_bytes, case.layer)
usual.forward()
assert make("CtxGetCurrent").value is None
cuda("CtxSetCurrent", context)
usual.check()

if usual.needs.capturable:
    graph = capture(stream, usual.forward)
    check_replay(usual, graph, 7)
    cuda("GraphExecDestroy", graph)
for name in sys.argv[7:]:
    globals()[f"check_{name}"]()

c_api.library.moe_instance_destroy(instance)
assert make("CtxGetCurrent").value == context.value
if "nccl_comm" in options:
    assert nccl.ncclCommDestroy(options["nccl_comm"]) == 0
for memory in buffers:
    cuda("MemFree_v2", memory)
cuda("DevicePrimaryCtxRelease_v2", 0)
print("done")
