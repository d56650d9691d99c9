"""Compiles with moe-run, in a process of its own, so that this one holds no LLVM of ours."""

import json
import operator
import os
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, SupportsIndex, TypeAlias

from moe_mlir._fork import delay_forks, make_folder
from moe_mlir._library import DTYPES, MoeError
from moe_mlir._tools import locate

#: A request, or one of its objects. docs/python.md lists the keys.
Json: TypeAlias = dict[str, Any]

#: The names that a request has for the types of tensors.
TYPE_NAMES = dict(zip(DTYPES, ("bf16", "f16", "f32", "f64", "i32", "i64", "i8"), strict=True))
#: The types that a layer can compute in.
LAYER_TYPES = ("bfloat16", "float16", "float32")
#: By the kind of a reply's error. Any other kind is a `MoeError`.
_ERRORS: dict[str, type[Exception]] = {"invalid-value": ValueError}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to compile a layer. Each field is the option of moe-run with that name."""

    batch_invariant: bool = False
    chunk_tokens: int | None = None
    parallel: str = "auto"
    dispatcher: Literal["auto", "local", "all-gather", "all-to-all", "low-latency"] = "auto"
    token_layout: Literal["auto", "replicated", "split"] = "auto"
    capturable: bool = False
    peer_memory: bool = True
    pipelining: Literal["auto", "always", "never"] = "auto"
    compression: Literal["auto", "always", "never"] = "auto"
    families: "str | os.PathLike[str] | None" = None


@dataclass(frozen=True)
class Reply:
    #: Equal for layers that one module serves.
    identity: str
    #: The decoder layer whose tensors were asked for; None for stacked experts.
    layer: int | None
    #: Of a query: the GEMMs that would run on a GPU without its tensor cores.
    plain_gemms: tuple[str, ...]


def describe_options(options: Options) -> Json:
    """As the `sharding` of a request."""
    sharding: Json = {
        "parallel": str(options.parallel),
        "dispatcher": str(options.dispatcher),
        "token-layout": str(options.token_layout),
        "batch-invariant": bool(options.batch_invariant),
        "capturable": bool(options.capturable),
        "peer-memory": bool(options.peer_memory),
        "pipelining": str(options.pipelining),
    }
    if options.chunk_tokens is not None:
        sharding["chunk-tokens"] = options.chunk_tokens
    return sharding


def describe_path(path: "str | os.PathLike[str]") -> str | list[int]:
    """JSON's strings are UTF-8, so any other path goes as its bytes."""
    raw = os.fsencode(os.path.abspath(path))
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)


def _convert_integer(value: object) -> int:
    """Such as numpy's."""
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"expected a value that JSON can hold, found {value!r}")
    return operator.index(value)


def serialise(request: Json) -> str:
    return json.dumps(request, default=_convert_integer)


def run_driver(*arguments: str | Path) -> Json:
    """The JSON that moe-run prints."""
    with delay_forks:
        process = subprocess.Popen(
            [locate("moe-run"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    try:
        output, errors = process.communicate()
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        raise MoeError(errors.strip() or f"moe-run has ended with the status {process.returncode}")
    reply: Json = json.loads(output)
    return reply


def _ask(request: Json, folder: str) -> Json:
    # A pipe would never end if the child of a fork held it open.
    path = Path(folder, "request.json")
    path.write_text(serialise(request))
    reply = run_driver("--internal-request", path)
    if error := reply.get("error"):
        raise _ERRORS.get(error["kind"], MoeError)(error["message"])
    return reply


def check_import(model: Json) -> None:
    """Raises what the compiler has against a request's `model`, wherever that is to run."""
    with make_folder() as folder:
        _ask({"model": model}, folder)


def send_request(request: Json, folder: str) -> Reply:
    """The compiler's notes become warnings."""
    reply = _ask(request, folder)
    for note in reply["notes"]:
        warnings.warn(note, stacklevel=1)
    return Reply(reply["identity"], reply["layer"], tuple(reply.get("plain-gemms", ())))
