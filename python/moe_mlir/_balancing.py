"""Asks `moe-run --balance` what a placement does to the ranks' loads."""

import operator
import os
from dataclasses import dataclass
from pathlib import Path

from moe_mlir import _hub
from moe_mlir._compiler import run_driver
from moe_mlir._fork import make_folder
from moe_mlir._layer import PathLike
from moe_mlir._library import MoeError


def find_config(model: PathLike, revision: str | None) -> str:
    """Balancing needs no weights, so a folder may lack any of its shards."""
    if name := _hub.find_name(model, revision):
        return _hub.fetch_config(name, revision)
    if not os.path.exists(model):
        raise MoeError(f"there is no folder or file '{model}'")
    return os.path.abspath(Path(model, _hub.CONFIG) if os.path.isdir(model) else model)


@dataclass(frozen=True)
class Balancer:
    config: str
    ranks: int
    spare_slots: int
    nodes: int
    families: "PathLike | None"

    def compare(self, loads: Path, layer: int) -> tuple[list[float], list[float]]:
        """Each rank's load with the experts in order, and under the balanced placement."""
        counts = {"layer": layer, "ranks": self.ranks, "spare-slots": self.spare_slots}
        counts["nodes"] = self.nodes
        flags = [f"--{name}={operator.index(count)}" for name, count in counts.items()]
        if self.families is not None:
            flags.append(f"--families={os.fspath(self.families)}")
        with make_folder() as folder:
            placement = Path(folder, "placement.json")
            report = run_driver(
                self.config, *flags, f"--balance={loads}", "-o", placement, "--json"
            )
        return report["loads"]["ranks"], report["balanced_loads"]["ranks"]
