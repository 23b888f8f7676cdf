"""The context that a run's prompts need. A GPU allocates its caches whole, so room that is never used costs memory."""

from collections.abc import Sequence

from spec.engine.options import DEFAULT_CONTEXT
from spec.prompts.records import Prompt
from target.base.errors import UserError
from target.text.tokenizer import Tokenizer

STEP = 1024  # tokens. Timing each width of a round also writes up to about this many.


def context_for(prompts: Sequence[Prompt], tokenizer: Tokenizer, thinking: bool | None, new_tokens: int) -> int | None:
    """Returns the context that the prompts and their answers need, or None for the default.

    Conversations take the default, as they grow with their answers. So does a bad prompt, which is reported later.
    """
    if any(prompt.later for prompt in prompts):
        return None
    try:
        longest = max(len(prompt.ids(tokenizer, thinking, DEFAULT_CONTEXT)) for prompt in prompts)
    except UserError:
        return None
    return min(-(-(longest + max(new_tokens, STEP)) // STEP) * STEP, DEFAULT_CONTEXT)
