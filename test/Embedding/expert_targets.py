"""Runs `Experts` on a device of torch's, or its module through the C library."""

import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

from moe_mlir import Experts, Options, PackedTensors
from moe_mlir._compiler import describe_path, send_request
from moe_mlir._experts import _describe_model

CAPABILITIES = {
    "simulated": 90,
    "simulated-sm_80": 80,
    "simulated-sm_120": 120,
    "simulated-plain": 75,
}


@dataclass
class Results:
    outputs: list
    #: Only of packed weights, and the latter only if they were not quantised on the way.
    packed: torch.Tensor = None
    unpacked: dict = field(default_factory=dict)


def get_storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def view_like(storage, tensor):
    return storage.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def move(tensor, device):
    """`to` would make some strides dense."""
    return view_like(get_storage(tensor).to(device), tensor)


def run_in_torch(device, case, batches, compression="auto"):
    tensors = {name: move(tensor, device) for name, tensor in case.tensors.items()}
    most = max(len(inputs[0]) for inputs in batches)
    experts = Experts(
        tensors, case.config, options=Options(chunk_tokens=most, compression=compression)
    )
    results = Results([])
    if case.config.packed:
        packed = PackedTensors(experts, tensors)
        tensors = {name: (tensors | packed.tensors)[name] for name in experts.tensor_names}
        results.packed = packed.tensors["packed"].cpu()
        if not case.config.quantize:
            results.unpacked = {name: t.cpu() for name, t in packed.unpack().items()}
    for inputs in batches:
        results.outputs.append(experts(*(x.to(device) for x in inputs), tensors=tensors).cpu())
    return results


def describe_request(case, capability, multiprocessors=3, **sharding):
    return {
        "model": _describe_model(case.tensors, case.config),
        "gpu": {"capability": capability, "multiprocessors": multiprocessors},
        "sharding": sharding,
    }


def write_module(request, folder):
    send_request(request | {"output": describe_path(folder / "layer.moe")}, str(folder))
    return folder / "layer.moe"


def run_module(capability, folder, case, batches, schedule="", compression="auto"):
    """On the first GPU of whichever driver a new process finds."""
    most = max(len(inputs[0]) for inputs in batches)
    request = describe_request(case, capability, **{"chunk-tokens": most})
    module = write_module(request | {"schedule": schedule, "compression": compression}, folder)
    job = {
        "tensors": {name: get_storage(t).numpy() for name, t in case.tensors.items()},
        "batches": [(len(xs[0]), [get_storage(x).numpy() for x in xs]) for xs in batches],
        "unpacks": case.config.packed and not case.config.quantize,
    }
    command = [sys.executable, Path(__file__).parent / "Inputs/parameters.py", module]
    run = subprocess.run(command, input=pickle.dumps(job), stdout=subprocess.PIPE, check=True)
    outputs, packed, unpacked = pickle.loads(run.stdout)
    shape = (case.hidden,) if case.config.combine else (case.config.top_k, case.hidden)
    return Results(
        [torch.from_numpy(output).view(case.dtype).view(-1, *shape) for output in outputs],
        None if packed is None else torch.from_numpy(packed).view(case.experts, -1),
        {name: view_like(torch.from_numpy(b), case.tensors[name]) for name, b in unpacked.items()},
    )
