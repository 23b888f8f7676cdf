"""FP4 as DeepSeek stores it: MXFP4's values, with the codes and the scales in tensors of their own."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from target.checkpoint.kinds import dequantize
from target.checkpoint.weight import Weight

BLOCK = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp4Weight(Weight):
    """An MXFP4 weight that the CPU's kernels read where it lies. Other readers get a copy in GGUF's layout."""

    codes: Weight  # [rows, columns / 2], with the even column in the low nibble
    exponents: Weight  # [rows, columns / BLOCK]

    @classmethod
    def joining(cls, codes: Weight, exponents: Weight) -> "Fp4Weight":
        shape = codes.shape[0], 2 * codes.shape[1]
        return cls(codes.source, codes.offset, "mxfp4", shape, codes=codes, exponents=exponents)

    def _blocks(self, ids: np.ndarray | slice) -> np.ndarray:
        pairs, exponents = self.codes.bytes[ids], self.exponents.bytes[ids]
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*exponents.shape, 2, BLOCK // 2)
        blocks = np.concatenate([exponents[..., None], codes[:, :, 0] | codes[:, :, 1] << 4], 2)
        return blocks.reshape(len(blocks), -1)

    @property
    def bytes(self) -> np.ndarray:
        return self._blocks(slice(None))

    def read_rows(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(dequantize(self._blocks(ids), self.kind))

    def page_in(self) -> None:
        self.codes.page_in()
        self.exponents.page_in()

    def release(self) -> None:
        self.codes.release()
        self.exponents.release()
