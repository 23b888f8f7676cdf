"""Launches the kernels that turn logits into tokens."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.kernels.cuda import nucleus, sample
from target.kernels.cuda.arguments import strided
from target.kernels.cuda.deepseek_ops import Compressed
from target.kernels.cuda.fused import radix

ROOMY = {"num_warps": 8, "maxnreg": 255}  # left to itself, the assembler spills to fit more programs


class Sampler(Compressed):
    """Adds filters, penalties and sampling."""

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        out = self.empty(len(logits), dtype=torch.int64)
        arguments = *strided(logits)[:2], filters, *strided(keys)[:2], ids, logits.shape[1], 2 * self.tiles.block
        self.launch(sample.sample, (len(logits),), out, *arguments, num_warps=16, maxnreg=128)
        return out

    def finite(self, logits: Tensor, sampled: Tensor) -> Tensor:
        out, block = self.empty(len(logits), dtype=torch.int64), 16 * self.tiles.block
        arguments = *strided(logits)[:2], *strided(sampled)[:2], logits.shape[1], block
        self.launch(sample.finite, (len(logits),), out, *arguments, num_warps=16)
        return out

    def penalise(self, logits: Tensor, tables: Tensor, paths: Tensor) -> None:
        (count, n), width = logits.shape, paths.shape[1]
        arguments = *strided(tables), *strided(paths)[:2], count // len(tables), n, tables.shape[2], width
        sizes = next_power_of_2(width), 128, 4 * self.tiles.block
        self.launch(sample.penalise, (count,), *strided(logits)[:2], *arguments, *sizes, num_warps=8)

    def rescore(
        self, tokens: Tensor, logits: Tensor, successors: Tensor, gates: Tensor, previous: Tensor, vocab: int
    ) -> Tensor:
        out, (_, count, rank), block = self.empty(len(tokens), vocab), successors.shape, self.tiles.block
        arguments = tokens, logits, successors, *strided(gates)[:2], previous, vocab, count, rank
        self.launch(sample.rescore, (len(tokens), cdiv(vocab, block)), out, *arguments, next_power_of_2(rank), block)
        return out

    def top_ks(self, logits: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the counts that give each row's top k, and notes that hold its peaks."""
        (count, n), tiles = logits.shape, self.tiles_for("sample")
        counts = self.empty(count, 4, tiles.chunks, 256, dtype=torch.int32)
        notes = self.empty(count, radix.NOTES.value, tiles.chunks, dtype=torch.int32)
        for byte in range(4):
            arguments = counts, notes, *strided(logits)[:2], filters, n, byte, tiles.chunks, tiles.block
            self.launch(radix.count_logits, (tiles.chunks, count), *arguments, num_warps=tiles.warps)
        return counts, notes

    def distribution(self, logits: Tensor, filters: Tensor) -> Tensor:
        (count, n), (counts, notes), tiles = logits.shape, self.top_ks(logits, filters), self.tiles_for("sample")
        out, masses, grid = self.empty(count, n), self.empty(*counts.shape), (tiles.chunks, count)
        arguments = masses, notes, counts, *strided(logits)[:2], filters, n
        for byte in range(4):
            self.launch(nucleus.weigh_byte, grid, *arguments, byte, tiles.chunks, tiles.span, **ROOMY)
        self.launch(nucleus.write_chances, grid, out, *arguments, tiles.chunks, tiles.block, **ROOMY)
        return out
