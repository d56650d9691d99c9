"""Takes a CPU through the plug-ins' path for compressed weights, which only a GPU compresses."""

import contextlib
import os
from unittest import mock

import torch

from moe_mlir import _compressing


def treat_packing_as_compression():
    """Where the environment asks for compression, and there is no GPU."""
    if os.environ.get("MOE_MLIR_COMPRESSION") != "always" or torch.cuda.device_count():
        return contextlib.nullcontext()
    return mock.patch.multiple(
        _compressing, is_candidate=lambda *_: True, _check_gain=lambda *_: None
    )
