"""A lossy acceptance rule: a draft passes if it is among the target's k likeliest tokens.

python -m spec.run --config-dir examples task=bench verify=top_k verify.options.k=3
"""

from spec import Accepted, Rule


class TopK(Rule):
    def __init__(self, k=3):
        self.k = k

    def launch(self, entry, logits, ops):
        """Row n predicts draft n, and the last row follows the whole draft."""
        return logits[:-1].topk(self.k).indices

    def accept(self, entry, samples, tested):
        """`tested` is what `launch` returned, as a list. The target's own sample ends the round."""
        for count, draft in enumerate(entry.draft):
            if draft != samples[count] and draft not in tested[count]:
                return Accepted(count, samples[count])
        return Accepted(len(entry.draft), samples[-1])
