"""The keys and values that a fused step keeps."""

import torch

from narrowfloat.torch.decoding.fused.llama_like import LlamaLike


class KvCache:
    """Every layer's keys and values, in the model's dtype. A layer with a sliding window keeps all of them too.

    Attributes:
        entries: [layers, 2, kv heads, capacity, head size], with the keys before the values. Positions that have not
            been written hold garbage.
        rotations: `LlamaLike.rotations` for the same capacity.
    """

    def __init__(self, model: LlamaLike, capacity: int) -> None:
        self._model = model
        self._allocate(capacity)

    @property
    def capacity(self) -> int:
        return int(self.entries.shape[3])

    def grow(self, capacity: int) -> None:
        """Moves the entries to a larger tensor."""
        old = self.entries
        self._allocate(capacity)
        self.entries[:, :, :, : old.shape[3]] = old

    def _allocate(self, capacity: int) -> None:
        model = self._model
        shape = len(model.blocks), 2, model.n_kv_heads, capacity, model.head_size
        self.entries = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.rotations = model.rotations(capacity)
