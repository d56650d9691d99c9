"""parameters.py MODULE: packs, runs and unpacks on the first GPU, through the C library.

A pickled job comes on the standard input, with every tensor as its bytes, and the results leave
likewise.
"""

import ctypes
import pickle
import sys
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import cuda_api
from moe_mlir._library import _ITEM_BYTES, Instance


def upload(array):
    memory = cuda_api.allocate(array.nbytes)
    cuda_api.upload(memory, array)
    return memory.value


def make_garbage(size):
    return upload(np.full(size, 255, np.uint8))


def download(address, size):
    array = np.empty(size, np.uint8)
    cuda_api.cuda("MemcpyDtoH_v2", c_void_p(array.ctypes.data), c_void_p(address), c_size_t(size))
    return array


def upload_escapes(room):
    records = np.full((1 + room, 32), -1, np.int32)
    records[0, :2] = 0, room
    return upload(records)


def make_escapes():
    """Packs without any room, and returns just the room that that asks for."""
    empty = upload_escapes(0)
    table[names.index("escapes")] = upload(np.array([empty], np.int64))
    instance.move_weights(0, ctypes.addressof(table), unpacks=False)
    return upload_escapes(int(download(empty, 4).view(np.int32)[0]))


job = pickle.load(sys.stdin.buffer)
cuda_api.start()
instance = Instance(sys.argv[1], 0, 0, 1, None)
names = [parameter.name for parameter in instance.parameters]
sizes = {name: array.nbytes for name, array in job["tensors"].items()}
addresses = {name: upload(array) for name, array in job["tensors"].items()}
table = (c_void_p * len(names))(*map(addresses.get, names))
moved = [
    index for index, parameter in enumerate(instance.parameters) if not parameter.is_in_forward
]

packed, unpacked = None, {}
if "packed" in names:
    place = names.index("packed")
    size = int(np.prod(instance.parameters[place].shape))
    table[place] = make_garbage(size)
    if "escapes" in names:
        table[names.index("escapes")] = upload(np.array([make_escapes()], np.int64))
    instance.move_weights(0, ctypes.addressof(table), unpacks=False)
    packed = download(table[place], size)
    for index in moved:
        table[index] = make_garbage(sizes[names[index]])
    if job["unpacks"]:
        instance.move_weights(0, ctypes.addressof(table), unpacks=True)
        unpacked = {names[index]: download(table[index], sizes[names[index]]) for index in moved}
    for index in moved:
        table[index] = None

outputs = []
for tokens, inputs in job["batches"]:
    size = instance.find_workspace_bytes(tokens)
    (port,) = instance.outputs
    output_size = tokens * port.width * _ITEM_BYTES[port.dtype]
    output = make_garbage(output_size)
    buffers = make_garbage(size), size, *map(upload, inputs), output
    instance.forward(0, tokens, tokens, ctypes.addressof(table), *buffers)
    outputs.append(download(output, output_size))
pickle.dump((outputs, packed, unpacked), sys.stdout.buffer)
