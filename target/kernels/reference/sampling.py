"""The reference kernels that turn logits into tokens."""

import numpy as np
import torch
from torch import Tensor

from target.step.penalties import BIAS, FACTOR, GAP, LEVEL, NUMBER, OFFSET
from target.step.sampling import uniform

NO_RESIDUAL = 1e-8


class SamplingKernels:
    """The part of `Kernels` that follows the head."""

    def rescore(
        self, tokens: Tensor, logits: Tensor, successors: Tensor, gates: Tensor, previous: Tensor, vocab: int
    ) -> Tensor:
        """Returns logits [rows, vocab] in which only the shortlisted `tokens` have a chance.

        A token's is its own plus the sum of its successor code, the gates and the previous token's code, multiplied.
        """
        scores = logits + (successors * (gates * previous)[:, None]).sum(2)
        return scores.new_full((len(tokens), vocab), -torch.inf).scatter(1, tokens, scores)

    def penalise(self, logits: Tensor, tables: Tensor, paths: Tensor) -> None:
        """Applies the bias, the penalties and then min_p, in place. A factor divides a positive logit.

        Each of the `tables` serves an equal run of rows. A row also counts the drafts in its `paths`, which end at
        their first 0. target/step/penalties.py describes both. Numbers past the logits' columns are passed over.
        """
        (rows, n), tables = logits.shape, tables.repeat_interleave(len(logits) // len(tables), 0)
        listed, drafted = (numbers.long().clamp(max=n + 1) for numbers in (tables[:, NUMBER], paths))
        blank = logits.new_zeros(rows, n + 2)
        levels, biases = (blank.scatter(1, listed, tables[:, field])[:, 1:-1] for field in (LEVEL, BIAS))
        times = blank.scatter_add(1, drafted, (paths > 0).cumprod(1).to(blank))[:, 1:-1]
        levels = torch.where(times > 0, levels.clamp(min=1) + times, levels).long()
        values, factors = logits + biases, tables[:, FACTOR].gather(1, levels)
        values = torch.where(values > 0, values / factors, values * factors) - tables[:, OFFSET].gather(1, levels)
        logits.copy_(values.masked_fill(values < values.amax(1, True) + tables[:, GAP, :1], -torch.inf))

    def distribution(self, logits: Tensor, filters: Tensor) -> Tensor:
        """Returns probabilities after each row's temperature, top-k and top-p. Ties at a cutoff stay."""
        out = torch.zeros_like(logits)
        for row, (temperature, top_k, top_p) in enumerate(filters.tolist()):
            if temperature == 0:
                out[row, logits[row].argmax()] = 1
                continue
            weights = ((logits[row] - logits[row].max()) / temperature).exp()
            if 0 < top_k < len(weights):
                weights = weights * (weights >= weights.topk(int(top_k)).values[-1])
            if top_p < 1:
                ranked = weights.sort(descending=True).values
                mass = ranked.cumsum(0)
                weights = weights * (weights >= ranked[(mass < top_p * mass[-1]).sum()])
            out[row] = weights / weights.sum()
        return out

    def sample(self, logits: Tensor, filters: Tensor, keys: Tensor, ids: Tensor | None = None) -> Tensor:
        """Samples a token a row, by Gumbel noise under its key. `ids` names the columns of a reduced vocabulary."""
        ids = torch.arange(logits.shape[1], device=logits.device) if ids is None else ids
        if not filters[:, 0].any():
            return ids[logits.argmax(-1)]
        noise = -np.log(uniform(keys.cpu().numpy()[:, None], ids.cpu().numpy()))
        return ids[(self.distribution(logits, filters).cpu() / torch.from_numpy(noise)).argmax(-1).to(ids.device)]

    def finite(self, logits: Tensor, sampled: Tensor) -> Tensor:
        """Returns the sampled tokens, with -1 for each row whose logits hold a NaN or an infinity."""
        return torch.where(logits.isfinite().all(-1), sampled, -1)

    def mask(self, logits: Tensor, bits: Tensor) -> None:
        """Sets to -inf, in place, each logit whose bit is clear. `bits` is int32, with 32 tokens to a word, low first.

        This is not for a recorded step. It reads nothing on the host, so GPUs use it as it is.
        """
        places = 1 << torch.arange(32, dtype=torch.int32, device=bits.device)
        logits.masked_fill_(((bits[..., None] & places) == 0).flatten(1)[:, : logits.shape[1]], -torch.inf)

    def residual(self, p: Tensor, q: Tensor | None, draft: Tensor, coins: Tensor) -> Tensor:
        """Returns rejection sampling's logits: the draft alone if its coin is below p / q, else what p has over q.

        This is the ratio rule. A q of None is one-hot. This reads nothing on the host, so GPUs use it as it is.
        """
        alone = torch.zeros_like(p).scatter(1, draft[:, None], 1)
        q = alone if q is None else q
        passed = coins[:, None] * q.gather(1, draft[:, None]) < p.gather(1, draft[:, None])
        excess = (p - q).clamp(min=0)
        return torch.where(passed, alone, torch.where(excess.sum(1, keepdim=True) > NO_RESIDUAL, excess, p)).log()
