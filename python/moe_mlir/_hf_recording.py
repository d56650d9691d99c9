"""Records the inputs and the loads of a model's MoE layers while it reads the user's text."""

import contextlib
import operator
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from moe_mlir._hf_site import show_progress
from moe_mlir._hf_taps import Tap, find_taps
from moe_mlir._layer import PathLike
from moe_mlir._library import MoeError
from moe_mlir._recorded import locate_inputs, locate_loads, write_loads

#: The keywords of a model's forward, as a tokenizer returns them.
Batch: TypeAlias = Mapping[str, Any]


class _Record:
    """What one layer has seen of the tokens that are no padding."""

    def __init__(self, tap: Tap, max_input_tokens: int | None) -> None:
        self._tap = tap
        self._room = max_input_tokens
        self._inputs: dict[str, list[Tensor]] = {}
        self._loads = torch.zeros((), dtype=torch.int64, device="cpu")

    def add(self, batch: Batch, is_real: Tensor) -> None:
        inputs, ids = self._tap.take(len(is_real))
        counts = torch.bincount(ids[is_real].flatten(), minlength=self._tap.num_experts)
        self._loads = self._loads + counts[: self._tap.num_experts]
        rows = is_real.nonzero()[: self._room, 0]
        if self._tap.is_hash:
            inputs["input_ids"] = batch["input_ids"].flatten().to("cpu", torch.int32)
        for name, tensor in inputs.items():
            self._inputs.setdefault(name, []).append(tensor[rows])
        if self._room is not None:
            self._room -= len(rows)

    def write(self, folder: Path, layer: int) -> None:
        inputs = {name: torch.cat(parts) for name, parts in self._inputs.items()}
        save_file(inputs, locate_inputs(folder, layer))
        write_loads(locate_loads(folder, layer), self._loads.tolist())
        # safetensors lets only the owner read its files, whatever the umask.
        shutil.copymode(locate_loads(folder, layer), locate_inputs(folder, layer))


def _choose_taps(model: Any, layers: Iterable[int] | None) -> dict[int, Tap]:
    taps = find_taps(model)
    chosen = sorted(taps if layers is None else set(map(operator.index, layers)))
    if not chosen or not taps.keys() >= set(chosen):
        raise ValueError(f"expected some of the MoE layers {sorted(taps)}, found {chosen}")
    return {layer: taps[layer] for layer in chosen}


def _tokenise(text: object, tokenizer: Any) -> Batch:
    if tokenizer is not None and isinstance(text, str):
        batch: Batch = tokenizer(
            text, return_tensors="pt", return_attention_mask=True, return_token_type_ids=False
        )
        return batch
    if tokenizer is None and isinstance(text, Mapping):
        return text
    found = f"{type(text).__name__} {'without' if tokenizer is None else 'with'} one"
    raise TypeError(f"expected strings with a tokenizer, or batches without one, found {found}")


def _find_real_tokens(batch: Batch, pad_token_id: int | None) -> Tensor:
    """For each token of the flattened batch, whether it is no padding."""
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    tokens = batch.get("inputs_embeds") if ids is None else ids
    if not isinstance(tokens, Tensor) or tokens.ndim != (3 if ids is None else 2):
        raise TypeError(
            "expected a batch with 'input_ids' as a tensor of [batch, sequence], as a tokenizer "
            'gives with return_tensors="pt"'
        )
    shape = tokens.shape[:2]
    if mask is None:
        if ids is not None and pad_token_id is not None and (ids == pad_token_id).any():
            raise ValueError(
                f"a batch holds the padding token {pad_token_id}, so it needs an 'attention_mask'"
            )
        mask = torch.ones(shape)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"expected an 'attention_mask' tensor of {list(shape)}, found {found}")
    return mask.flatten().cpu() != 0


@contextlib.contextmanager
def _observe(model: nn.Module, taps: Iterable[Tap]) -> Iterator[None]:
    """Training would add noise to the routing, and a compiled graph would pass the hooks by."""
    with contextlib.ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for tap in taps:
            stack.enter_context(tap.attach())
        yield


@contextlib.contextmanager
def _create_folder(path: Path) -> Iterator[Path]:
    """It appears whole or not at all. A rename cannot replace a file, or a folder with files."""
    if os.path.lexists(path):
        raise FileExistsError(f"'{path}' exists already; a recording needs a new folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=path.parent) as private:
        # Unlike the temporary one, this folder has the usual permissions.
        draft = Path(private, "draft")
        draft.mkdir()
        yield draft
        draft.rename(path)


def _run_batch(model: Any, batch: Batch) -> None:
    # accelerate moves the inputs of an offloaded model itself.
    device = "cpu" if model.device.type == "meta" else model.device
    moved = {key: v.to(device) if isinstance(v, Tensor) else v for key, v in batch.items()}
    model(**{"use_cache": False} | moved)


def record_layers(
    model: Any,
    texts: str | Batch | Iterable[str] | Iterable[Batch],
    folder: PathLike,
    *,
    tokenizer: Any = None,
    layers: Iterable[int] | None = None,
    max_input_tokens: int | None = None,
) -> list[int]:
    """Runs `model` on `texts`, and returns the numbers of the MoE layers that it has recorded.

    `texts` are strings for the `tokenizer`, or else batches that are tokenised already. The new
    `folder` gets each layer's `inputs-<layer>.safetensors` for `moe-run --input`, and its
    `loads-<layer>.json` for `moe-run --balance`. Neither holds padding. The loads count all tokens,
    and the inputs are the first `max_input_tokens`.
    """
    if max_input_tokens is not None and operator.index(max_input_tokens) < 1:
        raise ValueError(f"expected max_input_tokens to be at least 1, found {max_input_tokens}")
    taps = _choose_taps(model, layers)
    records = {layer: _Record(tap, max_input_tokens) for layer, tap in taps.items()}
    pad_token_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    has_tokens = False
    with _create_folder(Path(folder).absolute()) as draft, _observe(model, taps.values()):
        items = [texts] if isinstance(texts, (str, Mapping)) else texts
        for text in show_progress("recording", items):
            batch = _tokenise(text, tokenizer)
            is_real = _find_real_tokens(batch, pad_token_id)
            if is_real.any():
                has_tokens = True
                _run_batch(model, batch)
                for record in records.values():
                    record.add(batch, is_real)
        if not has_tokens:
            raise MoeError("there is nothing to record: the texts have no tokens but padding")
        for layer, record in records.items():
            record.write(draft, layer)
    return list(records)
