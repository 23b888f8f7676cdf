"""Launches the fused kernels of long rows: MLA's attention, the indexer's selection, and sampling."""

import torch
from torch import Tensor
from triton import cdiv

from target.kernels.cuda.arguments import strided
from target.kernels.cuda.fused import latent, radix
from target.kernels.cuda.fused.mixture_ops import MixtureFusions
from target.kernels.cuda.tiles import attention_name
from target.step.batch import PAGE_SIZE, Visible

LATENT_ROWS = 128  # rows that attend at a time, which bounds the splits' working memory
WIDEST_LATENT = 512  # whose sums still fit in registers
LONG_ROW = 8192  # past this many positions or tokens, programs share a row
SELECTED_ROWS = 32  # more rows than these fill the GPU with one program each


class TritonFusions(MixtureFusions):
    """All the fused operations of a GPU. One that its kernel cannot take runs as its plain operations."""

    def latent_attention(self, q: Tensor, pool: Tensor, width: int, seen: Visible, scale: float, bf16: bool) -> Tensor:
        ops, (count, heads, dim) = self.ops, q.shape
        tiles, widest = ops.tiles_for(attention_name(heads, 1, dim)), WIDEST_LATENT // (1 if ops.has_cores() else 4)
        if width == dim or width > widest:
            return super().latent_attention(q, pool, width, seen, scale, bf16)
        pages, ranges, selection = seen
        splits, most = tiles.splits if selection is None else tiles.latent_splits, min(count, LATENT_ROWS)
        out, members = self._empty(bf16, count, heads, width), tiles.latent_members if ops.has_cores() else 16
        parts, totals = self._empty(not ops.exact, most, heads, splits, width), ops.empty(most, heads, splits, 2)
        for start in range(0, count, LATENT_ROWS):
            some, n = slice(start, start + LATENT_ROWS), min(LATENT_ROWS, count - start)
            selected = (None, 0) if selection is None else (selection[some], selection.shape[1])
            chosen = ranges[some], ranges.stride(0), selected[0], selected[1]
            ops.launch(
                latent.attend_latents,
                (splits, cdiv(heads, members), n),
                *(parts, totals, q[some], pool, *strided(pages)[:2], *chosen, float(scale), n),
                *(heads, width, dim - width, ops.precision(), splits, tiles.span, members, max(1, members // heads)),
                num_warps=8,
                num_stages=1,
            )
            ops.merge(out[some], parts, totals, None, chosen, tiles.span, means=True)
        return out

    def index(self, q: Tensor, weights: Tensor, keys: Tensor, seen: Visible, top_k: int) -> Tensor:
        ops, count, room, tiles = self.ops, len(q), seen.pages.shape[1] * PAGE_SIZE, self.ops.tiles_for("index")
        if room <= max(LONG_ROW, top_k) or count > SELECTED_ROWS:
            return super().index(q, weights, keys, seen, top_k)
        ranks, grid = ops.ranks(q, weights, keys, seen, top_k), (tiles.chunks, count)
        counts, spoilt = (ops.empty(count, *shape, dtype=torch.int32) for shape in ((4, tiles.chunks, 256), grid[:1]))
        arguments = counts, spoilt, ranks, room, *strided(seen.ranges)[:2], top_k
        sizes = tiles.chunks, 2 * tiles.block
        for byte in range(4):
            self._launch("index", radix.count_ranks, grid, *arguments, byte, *sizes)
        out = ops.empty(count, top_k, dtype=torch.int64)
        self._launch("index", radix.write_selection, grid, out, *arguments, *sizes)
        return out

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        ops, (count, n), tiles = self.ops, logits.shape, self.ops.tiles_for("sample")
        if n <= LONG_ROW:
            return super().sample(logits, filters, keys, ids)
        (counts, notes), out = ops.top_ks(logits, filters), ops.empty(count, dtype=torch.int64)
        grid, row, sizes = (tiles.chunks, count), (*strided(logits)[:2], filters), (tiles.chunks, tiles.block)
        self._launch("sample", radix.race_chunks, grid, notes, counts, *row, *strided(keys)[:2], ids, n, *sizes)
        self._launch("sample", radix.weigh_chunks, grid, notes, *row, n, *sizes)
        self._launch("sample", radix.choose_token, (1, count), out, notes, *row, *strided(keys)[:2], ids, n, *sizes)
        return out
