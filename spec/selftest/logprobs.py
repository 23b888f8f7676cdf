"""Compares a target with the log-probabilities that `llama-perplexity --kl-divergence-base FILE` saved."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from target.base.errors import UserError
from target.models.target import Target
from target.state.pages import pages_for
from target.step.batch import CPU_CHUNK, Chunk
from target.text.tokenizer import Tokenizer

MAGIC = b"_logits_"
HEADER = len(MAGIC) + 12
MOST_DIVERGENCE = 0.05  # nats. Rounding gives far less; a wrong kernel or layout gives far more.


class Saved(NamedTuple):
    """The tokens and quantized log-probabilities in llama.cpp's file."""

    tokens: np.ndarray  # [texts, length]
    rows: np.ndarray  # [texts, rows]: the second half of each text but its last row
    vocab: int


def read_saved(path: Path) -> Saved:
    remedy = "Save one with: llama-perplexity -m MODEL -f TEXT --kl-divergence-base FILE"
    if not path.is_file():
        raise UserError(f"selftest.logprobs={path} does not exist. {remedy}")
    with path.open("rb") as file:
        header = file.read(HEADER).ljust(HEADER, b"\0")
    length, vocab, texts = np.frombuffer(header, "<i4", offset=len(MAGIC)).tolist()
    rows, width, start = length - 1 - length // 2, vocab + vocab % 2, HEADER + 4 * texts * length
    whole = header.startswith(MAGIC) and min(rows, vocab, texts) > 0
    if not whole or path.stat().st_size != start + texts * rows * (8 + 2 * width):
        raise UserError(f"{path} is truncated, or is not llama.cpp's file of log-probabilities. {remedy}")
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("levels", "<u2", width)])
    tokens = np.fromfile(path, "<i4", texts * length, offset=HEADER).reshape(texts, length)
    return Saved(tokens, np.memmap(path, row, "r", start, (texts, rows)), vocab)


def compare(target: Target, tokenizer: Tokenizer, saved: Saved) -> dict[str, Any]:
    if saved.vocab != target.architecture.vocab or not 0 <= saved.tokens.min() <= saved.tokens.max() < saved.vocab:
        raise UserError(f"selftest.logprobs is another model's: its vocabulary has {saved.vocab} tokens.")
    start = tokenizer.backend.encode("").ids if tokenizer.backend else []  # llama.cpp overwrites each text's start
    length, divergences, agreeing = saved.tokens.shape[1], [], []
    pages = range(pages_for(length))
    cache = target.allocate(len(pages))
    for text, rows in zip(saved.tokens.tolist(), saved.rows, strict=True):
        tokens, first = (start + text[len(start) :])[:-1], length // 2
        for at in range(0, len(tokens), CPU_CHUNK):
            piece = tokens[at : at + CPU_CHUNK]
            wanted = rows[max(at - first, 0) : max(at + len(piece) - first, 0)]
            logits = target.logits(Chunk(piece, at, pages, len(wanted)), cache)
            if logits is not None:
                theirs = wanted["levels"][:, : saved.vocab] * wanted["step"][:, None] + wanted["least"][:, None]
                ours, p = logits.cpu().log_softmax(1), torch.from_numpy(theirs).log_softmax(1)
                kept = torch.from_numpy(wanted["levels"][:, : saved.vocab] > 0)  # the file cuts the tail off
                divergences += (p.exp() * (p - ours) * kept).sum(1).tolist()
                agreeing += (ours.argmax(1) == p.argmax(1)).tolist()
    mean = float(np.nan_to_num(np.mean(divergences), nan=1e9))
    problem = f"the mean divergence is over {MOST_DIVERGENCE}" if mean > MOST_DIVERGENCE else None
    return {"tokens": len(agreeing), "divergence": mean, "same_top": float(np.mean(agreeing)), "problem": problem}
