"""The memory of one layer's packed matrices."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_mlir._experts import ESCAPES, PACKED, Experts

#: Of int32. The first record has the count of the others, and then the room for them.
_RECORD_WORDS = 32
#: At first there is a record for this many packed bytes, which trained weights seldom exceed.
_BYTES_PER_RECORD = 1 << 15


class PackedTensors:
    """Packs `tensors` for `experts`. Calls read `self.tensors`, whose addresses never change."""

    def __init__(self, experts: Experts, tensors: Mapping[str, Tensor]) -> None:
        self._experts = experts
        rows = torch.zeros(experts.packed_shape, dtype=torch.uint8, device=experts.device)
        self.tensors: dict[str, Tensor] = {PACKED: rows}
        self._records = rows.new_empty((0, _RECORD_WORDS), dtype=torch.int32)
        if ESCAPES in experts.tensor_names:
            self.tensors[ESCAPES] = rows.new_zeros(1, dtype=torch.int64)
            self._make_room(rows.numel() // _BYTES_PER_RECORD)
        self.pack(tensors)

    @property
    def nbytes(self) -> int:
        return int(self.tensors[PACKED].nbytes + self._records.nbytes)

    @torch.inference_mode()
    def _make_room(self, count: int) -> None:
        records = self._records.new_zeros((1 + count, _RECORD_WORDS))
        records[0, 1] = count
        self.tensors[ESCAPES].fill_(records.data_ptr())
        self._records = records

    @torch.inference_mode()
    def pack(self, tensors: Mapping[str, Tensor]) -> None:
        """On the current stream, which it waits for if the weights are compact."""
        self._records[:1, :1] = 0
        self._experts._move(tensors, self.tensors, unpacks=False)
        if len(self._records) and (count := int(self._records[0, 0])) >= len(self._records):
            self._make_room(count)
            self._experts._move(tensors, self.tensors, unpacks=False)

    def unpack(self, *, out: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """As `Experts.unpack`."""
        return self._experts._unpack(self.tensors, out)
