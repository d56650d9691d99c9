"""Times the protocol of peer memory on ranks that run at once: `python3 -m bench.latency`.

Each rank has a thread and a green context of one GPU, so no link is crossed. A small layer under
TP runs one token with its reduction and without, and the difference is the protocol's.
"""

import argparse
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_size_t, c_void_p
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench.driver import NON_BLOCKING, allocate, capture, cuda, make, split_gpu, start
from bench.suites import Shape
from bench.tables import format_table
from moe_mlir._library import Instance
from moe_mlir._tools import locate

_MULTIPROCESSORS = 8
_RANK_WIDTH = 64
_REPLAYS = 15


def _connect(module: Path, size: int) -> Iterator[Instance]:
    messages, meeting, turn = [b""] * size, threading.Barrier(size), threading.Lock()

    def gather(rank: int, own: bytes) -> bytes:
        messages[rank] = own
        turn.release()
        meeting.wait()
        joined = b"".join(messages)
        meeting.wait()
        turn.acquire()
        return joined

    def create(rank: int) -> Instance:
        start()
        with turn:
            return Instance(str(module), 0, rank, size, partial(gather, rank))

    with ThreadPoolExecutor(size) as threads:
        return threads.map(create, range(size))


def _place(count: int) -> int:
    """Zeros, which take as long as any other values."""
    memory = allocate(count)
    cuda("MemsetD8_v2", memory, 0, c_size_t(count))
    return memory.value or 0


def _record(instance: Instance, stream: c_void_p, hidden: int, forwards: int) -> c_void_p:
    weights, tokens, results = map(_place, (instance.weight_bytes, 2 * hidden, 2 * hidden))
    room = instance.find_workspace_bytes(1)
    workspace = _place(room)

    def enqueue() -> None:
        for _ in range(forwards):
            instance.forward(stream.value or 0, 1, 1, weights, workspace, room, tokens, results)

    return capture(stream, enqueue)


def _time_replays(graph: c_void_p, stream: c_void_p) -> float:
    """The median µs. The replays are enqueued at once, so that no rank waits for a host."""
    start()
    events = [make("EventCreate", 0) for _ in range(_REPLAYS + 1)]
    for event in events:
        cuda("GraphLaunch", graph, stream)
        cuda("EventRecord", event, stream)
    cuda("StreamSynchronize", stream)
    times = [c_float() for _ in range(_REPLAYS)]
    for time, pair in zip(times, pairwise(events), strict=True):
        cuda("EventElapsedTime", byref(time), *pair)
    return 1e3 * median(time.value for time in times)


def measure(streams: list[c_void_p], hidden: int, forwards: int, *flags: str) -> float:
    """The slowest rank's µs for a forward, on as many ranks as there are streams."""
    size = len(streams)
    shape = Shape("latency", hidden, size * _RANK_WIDTH, 4, 1)
    with tempfile.TemporaryDirectory() as folder:
        config, module = Path(folder, "config.json"), Path(folder, "layer.moe")
        config.write_text(json.dumps(shape.config()))
        options = [f"--ranks={size}", "--parallel=tp", "--dispatcher=local", "--max-tokens=1"]
        options += ["--target=cuda", "--compression=never", "--emit=module", f"-o={module}"]
        subprocess.run([locate("moe-run"), config, *options, *flags], check=True)
        instances = list(_connect(module, size))
    graphs = [
        _record(instance, stream, hidden, forwards)
        for instance, stream in zip(instances, streams, strict=True)
    ]
    cuda("StreamSynchronize", None)
    with ThreadPoolExecutor(size) as threads:
        return max(threads.map(_time_replays, graphs, streams)) / forwards


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m bench.latency", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8], metavar="N")
    parser.add_argument("--hidden", type=int, default=1024, metavar="N", help="default: 1024")
    parser.add_argument("--forwards", type=int, default=200, metavar="N", help="in one graph")
    options = parser.parse_args()
    # With fewer connections, one rank's stream may have to wait for another's.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    start()
    contexts = split_gpu(max(options.ranks), _MULTIPROCESSORS)
    streams = [make("GreenCtxStreamCreate", green, NON_BLOCKING, 0) for green, _ in contexts]
    rows = []
    for size in options.ranks:
        run = partial(measure, streams[:size], options.hidden, options.forwards)
        times = run(), run("--no-reduce")
        rows.append([str(size), *(f"{time:.2f}" for time in (*times, times[0] - times[1]))])
    print(format_table(["Ranks", "With the reduction", "Without", "Difference"], rows))


if __name__ == "__main__":
    main()
