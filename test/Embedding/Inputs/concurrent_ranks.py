"""Ranks that run at once on one GPU: a thread and a green context for each.

Arguments: the module, its checkpoint, the number of ranks, the most tokens of a rank, the number
of replays, and files with tokens and with their results. The module is batch-invariant, so a
token has that result in any batch.
"""

import ctypes
import os
import random
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))

import c_api
from cuda_api import (
    NON_BLOCKING,
    allocate,
    capture,
    cuda,
    download,
    make,
    split_gpu,
    start,
    upload,
)

module = c_api.open_module(Path(sys.argv[1]))
info = c_api.get_info(module)
source = c_api.make("source_open", os.fsencode(sys.argv[2]))
size, most, replays = map(int, sys.argv[3:6])
(tokens,), (results,) = (load_file(path).values() for path in sys.argv[6:8])
# As bits, which are quick to compare.
tokens, results = (rows.astype(ml_dtypes.bfloat16).view(np.uint16) for rows in (tokens, results))
NAN = np.uint16(0xFFFF)
draws = np.random.default_rng(0)
context = start()

# A round launches each graph once, with no wait between them. Each has tensors of its own.
GRAPHS = min(50, replays // 2)
counts = draws.integers(1, most + 1, (GRAPHS, size))
if info.splits_tokens:
    counts[draws.random(counts.shape) < 0.3] = 0
    counts[0, 0] = counts[1, -1] = 0
else:
    counts[:] = counts[:, :1]

# The simulator lets only one thread allocate at a time.
setting_up, meeting, messages = threading.Lock(), threading.Barrier(size), [b""] * size
threads = ThreadPoolExecutor(size)


def in_each_thread(function, *args):
    def work(rank):
        cuda("CtxSetCurrent", context)
        try:
            function(rank, *args)
        except Exception:
            # The others would wait for this rank for ever.
            traceback.print_exc()
            os._exit(1)

    list(threads.map(work, ranks))


class Rank:
    def __init__(self, number, green):
        self.number = number
        self.stream = make("GreenCtxStreamCreate", green, NON_BLOCKING, 0)
        self.blank = np.full((GRAPHS, most, tokens.shape[1]), NAN)
        self.inputs, self.outputs = (allocate(self.blank.nbytes) for _ in "xy")
        self.weights = allocate(info.weight_bytes)
        self.workspace_bytes = c_api.get_requirements(module, most).workspace_bytes
        self.workspace = allocate(self.workspace_bytes)
        self.delays = random.Random(number)
        self.has_started_nccl = False
        self.callback = c_api.Gather(self.gather)

    def gather(self, _, own, into, count):
        messages[self.number] = ctypes.string_at(own, count)
        # NCCL would refuse these ranks. Each message names its purpose.
        self.has_started_nccl |= b"NCCL" in messages[self.number]
        setting_up.release()
        meeting.wait()
        ctypes.memmove(into, b"".join(messages), size * count)
        meeting.wait()
        setting_up.acquire()
        return 0

    def create(self):
        with setting_up:
            options = {"device": 0, "rank": self.number, "all_gather": self.callback}
            self.instance = c_api.create_instance(module, **options)
        assert not self.has_started_nccl

    def destroy(self):
        with setting_up:
            c_api.library.moe_instance_destroy(self.instance)

    def forward(self, graph):
        offset = graph * self.blank[0].nbytes
        c_api.forward(
            self.instance,
            stream=self.stream,
            tokens=counts[graph, self.number],
            group_tokens=max(1, counts[graph].max()),
            weights=self.weights,
            workspace=self.workspace,
            workspace_bytes=self.workspace_bytes,
            inputs=(c_void_p(self.inputs.value + offset),),
            outputs=(c_void_p(self.outputs.value + offset),),
        )

    def prepare(self):
        c_api.load_weights(self.instance, source, self.weights.value, info.weight_bytes)
        self.graphs = [capture(self.stream, self.forward, graph) for graph in range(GRAPHS)]

    def give(self, chosen):
        upload(self.inputs, tokens[chosen])
        upload(self.outputs, self.blank)
        is_token = np.arange(most) < counts[:, [self.number]]
        self.expected = np.where(is_token[..., None], results[chosen], NAN)

    def replay(self, order):
        for graph in order:
            if self.delays.random() < 0.05:
                time.sleep(self.delays.uniform(0, 3e-4))
            cuda("GraphLaunch", self.graphs[graph], self.stream)
        cuda("StreamSynchronize", self.stream)

    def check(self):
        wrong = download(self.outputs, self.blank) != self.expected
        assert not wrong.any(), f"rank {self.number}: graph, token, column {np.argwhere(wrong)}"


ranks = [Rank(number, green) for number, (green, _) in enumerate(split_gpu(size, 8))]
in_each_thread(Rank.create)
for rank in ranks:
    rank.prepare()
for _ in range(replays // GRAPHS):
    chosen = draws.integers(len(tokens), size=(size, GRAPHS, most))
    for rank in ranks:
        rank.give(chosen[rank.number if info.splits_tokens else 0])
    # The green streams do not wait for the uploads. A download does.
    download(ranks[0].inputs, tokens[0])
    in_each_thread(Rank.replay, draws.permutation(GRAPHS))
    for rank in ranks:
        rank.check()
in_each_thread(Rank.destroy)
