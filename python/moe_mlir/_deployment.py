"""Where a layer runs, and the one instance that all layers of its shape have there."""

import hashlib
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from moe_mlir._compiler import (
    Json,
    Options,
    Reply,
    describe_options,
    describe_path,
    send_request,
    serialise,
)
from moe_mlir._fork import RenewedLock, delay_forks, make_folder
from moe_mlir._library import CPU, INSTANCES, Instance, MoeError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from moe_mlir._ranks import Ranks

#: The groups, by their `id`, whose GPUs the library has found to lack peer access.
_without_peer_access: set[int] = set()
#: By device and group, the identities of the modules that have been compiled and loaded there.
_identities: defaultdict[tuple[int, int | None], set[str]] = defaultdict(set)
#: By the key of a request that names no files, and so always gets the same reply.
_replies: dict[str, Reply] = {}
#: The same for queries.
_answers: dict[str, Reply] = {}
#: A module starts with its version and a checksum of all the rest.
_HEADER_BYTES = 24
_creating = RenewedLock()


def _parse_device(device: object) -> int:
    """A GPU's index, or `CPU`."""
    if type(device) is int:
        device = f"cuda:{device}"
    match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::([0-9]+))?", str(device))
    if not match:
        raise ValueError(f"expected the device 'cpu', 'cuda', 'cuda:N' or N, found '{device}'")
    if not match[1]:
        return CPU
    with delay_forks:
        import torch

    if not torch.cuda.is_available():
        raise MoeError(f"cannot use the device '{device}': torch finds no GPU")
    index = torch.cuda.current_device() if match[2] is None else int(match[2])
    if index >= torch.cuda.device_count():
        raise MoeError(f"cannot use '{device}': the last GPU is {torch.cuda.device_count() - 1}")
    return index


class Deployment:
    """A device, the ranks that share a layer, and the options to compile for them with."""

    def __init__(
        self, device: object, group: "ProcessGroup | None", options: Options | None = None
    ) -> None:
        if options is not None and not isinstance(options, Options):
            raise TypeError(
                f"expected options to be a moe_mlir.Options, found {type(options).__name__}"
            )
        self._options = options or Options()
        self._device = _parse_device(device)
        self._ranks: Ranks | None = None
        if group is not None:
            with delay_forks:
                from moe_mlir import _ranks

            ranks = _ranks.Ranks(group, self._device)
            self._ranks = ranks if ranks.size > 1 else None

    @property
    def _where(self) -> tuple[int, int | None]:
        return self._device, id(self._ranks.group) if self._ranks else None

    def _make_key(self, identity: object) -> str:
        return hashlib.sha256(repr((identity, *self._where)).encode()).hexdigest()[:32]

    def _load(self, identity: object, module: str) -> str:
        """Reads the file only if there is no such instance yet. The caller holds `_creating`."""
        key, ranks = self._make_key(identity), self._ranks
        if key not in INSTANCES:
            peers = (ranks.rank, ranks.size, ranks.gather) if ranks else (0, 1, None)
            INSTANCES[key] = Instance(module, self._device, *peers)
        return key

    def open(self, path: str) -> str:
        """The key of the instance of a stored module, which its copies share."""
        identity: list[object] = [os.stat(path).st_size]
        # The library explains anything else.
        if os.path.isfile(path):
            with open(path, "rb") as file:
                identity.append(file.read(_HEADER_BYTES))
        with _creating.lock:
            return self._load(identity, path)

    def _make_request(self, model: Json) -> Json:
        sharding = describe_options(self._options)
        if self._ranks:
            sharding |= self._ranks.describe()
            if id(self._ranks.group) in _without_peer_access:
                sharding["peer-memory"] = False
        if self._options.families is not None and "experts" not in model:
            model = model | {"families": describe_path(self._options.families)}
        request: Json = {"model": model, "sharding": sharding}
        request["compression"] = str(self._options.compression)
        if self._device != CPU:
            import torch

            gpu = torch.cuda.get_device_properties(self._device)
            request["gpu"] = {
                "capability": 10 * gpu.major + gpu.minor,
                "multiprocessors": gpu.multi_processor_count,
                "shared-bytes": gpu.shared_memory_per_multiprocessor,
                "l2-bytes": gpu.L2_cache_size,
                "mhz": gpu.clock_rate // 1000,
                "memory-gbps": 2 * gpu.memory_clock_rate * gpu.memory_bus_width // 8_000_000,
            }
        return request

    def _find_or_compile(self, request: Json) -> Reply:
        """Afterwards the reply's identity has an instance here."""
        asked = self._make_key(serialise(request))
        with _creating.lock:
            if asked in _replies:
                return _replies[asked]
            known = _identities[self._where]
            with make_folder() as folder:
                module = Path(folder, "layer.moe")
                wanted = {"known": list(known), "output": describe_path(module)}
                reply = send_request(request | wanted, folder)
                self._load(reply.identity, str(module))
            known.add(reply.identity)
            if not {"checkpoint", "families"} & request["model"].keys():
                _replies[asked] = reply
        return reply

    def query(self, model: Json) -> Reply:
        """Raises what `compile` would, without compiling."""
        request = self._make_request(model)
        asked = self._make_key(serialise(request))
        if asked not in _answers:
            with make_folder() as folder:
                _answers[asked] = send_request(request, folder)
        return _answers[asked]

    def compile(self, model: Json) -> tuple[str, int | None]:
        """The key of the instance for a request's `model`, and the number of its decoder layer."""
        request = self._make_request(model)
        try:
            reply = self._find_or_compile(request)
        except MoeError as error:
            # Only opening the other ranks' memory tells, and all ranks get the same answer. The
            # library has no status of its own for it.
            is_curable = "without peer access" in str(error) and request["sharding"]["peer-memory"]
            if not (self._ranks and is_curable):
                raise
            _without_peer_access.add(id(self._ranks.group))
        else:
            return self._make_key(reply.identity), reply.layer
        return self.compile(model)
