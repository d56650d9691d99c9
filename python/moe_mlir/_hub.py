"""Models on the Hugging Face Hub, of which only the files that a layer needs are fetched."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from moe_mlir._fork import delay_forks
from moe_mlir._library import MoeError

CONFIG = "config.json"
#: They state a quantisation beside `config.json`.
_SIDE_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
#: A checkpoint's tensors are listed by its index, or by its only file.
_CATALOGS = ("model.safetensors.index.json", "model.safetensors")
#: A path that ends as one of our files does is a mistyped file, and no model.
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.mlir)(?<!\.safetensors)", re.ASCII)
#: How a rank's attempt to read its tensors has ended.
_DONE, _FETCHED, _FAILED = b"d", b"s", b"f"

_Result = TypeVar("_Result")


def find_name(model: object, revision: str | None) -> str | None:
    """`model`, if it is a name on the Hub and no local path. Nothing else may have a `revision`."""
    if isinstance(model, str) and _NAME.fullmatch(model) and not os.path.lexists(model):
        return model
    if revision is not None:
        found = f"the path '{model}'" if isinstance(model, (str, os.PathLike)) else "tensors"
        raise ValueError(f"a revision is for a name on the Hub, found {found}")
    return None


@contextlib.contextmanager
def _use_hub(name: str, revision: str | None, what: str) -> Iterator[Any]:
    """Gives the library, and turns its failures into ours."""
    try:
        with delay_forks:
            import huggingface_hub
            from huggingface_hub import errors
    except ImportError as error:
        raise MoeError(
            f"there is no folder '{name}', and a model on the Hub needs huggingface_hub; "
            "install moe-mlir[hub]"
        ) from error
    try:
        yield huggingface_hub
    except errors.GatedRepoError as error:
        raise MoeError(
            f"'{name}' is gated; accept its terms on the Hub, and log in with `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise MoeError(
            f"there is no folder '{name}', and the Hub has no such model; if it is private, log in "
            "with `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise MoeError(f"'{name}' has no revision '{revision}' on the Hub") from error
    except (OSError, errors.HFValidationError) as error:
        why = "HF_HUB_OFFLINE is set, and the cache lacks it"
        if not huggingface_hub.is_offline_mode():
            why = str(error)
        raise MoeError(
            f"there is no folder '{name}', and its {what} cannot be fetched from the Hub: {why}"
        ) from error


def fetch_config(name: str, revision: str | None) -> str:
    with _use_hub(name, revision, CONFIG) as hub:
        return str(hub.hf_hub_download(name, CONFIG, revision=revision))


class Snapshot:
    """A folder in the Hub's cache with one commit of a model. Its shards come on demand."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._fetched: set[str] = set()
        wanted = [CONFIG, *_SIDE_FILES, *_CATALOGS]
        with _use_hub(name, revision, "description") as hub:
            self.folder: str = hub.snapshot_download(name, revision=revision, allow_patterns=wanted)
            where = (
                "in the cache, and HF_HUB_OFFLINE is set" if hub.is_offline_mode() else "on the Hub"
            )
        # A branch may move between two downloads.
        self._commit = os.path.basename(self.folder)
        files = set(os.listdir(self.folder))
        if CONFIG not in files:
            raise MoeError(f"'{name}' has no {CONFIG} {where}")
        if files.isdisjoint(_CATALOGS):
            raise MoeError(
                f"'{name}' has neither {' nor '.join(_CATALOGS)} {where}; only weights in "
                "safetensors can be read"
            )

    def _fetch_shard(self, error: MoeError) -> None:
        """That which the checkpoint reader has missed. Any other error is raised."""
        match = re.search(rf"the shard '.*?/{self._commit}/(.+?)' is missing", str(error))
        if not match or match[1] in self._fetched:
            raise error
        with _use_hub(self._name, self._commit, match[1]) as hub:
            hub.hf_hub_download(self._name, match[1], revision=self._commit)
        self._fetched.add(match[1])

    def supply(
        self, read: Callable[[], _Result], gather: Callable[[bytes], bytes] = bytes
    ) -> _Result:
        """Repeats `read` until it lacks no shard, so the reader alone decides which are needed.

        If all ranks must call `read` together, `gather` joins a byte of each, to keep them in step.
        """
        while True:
            results, outcome = [], _FAILED
            try:
                results.append(read())
                outcome = _DONE
            except MoeError as error:
                self._fetch_shard(error)
                outcome = _FETCHED
            finally:
                outcomes = gather(outcome)
            if _FAILED in outcomes:
                raise MoeError(f"rank {outcomes.index(_FAILED)} cannot load '{self._name}'")
            if _FETCHED not in outcomes:
                return results[0]
