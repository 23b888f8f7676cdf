"""The sizes of an engine, which the loop and the memory plan share."""

from dataclasses import dataclass, field, replace

from target.base.errors import check_least, check_range
from target.state.pages import pages_for
from target.state.pools import Capacity
from target.step.batch import MOST_NODES

DEFAULT_CONTEXT, DEFAULT_BATCH = 8192, 8
LEAST_CHECKPOINTS = 8  # ends of prefixes, of which there is otherwise room for one for each request
USUAL_MEMORY, MOST_MEMORY = 1 << 20, 1 << 24
SHORT_CONTEXT = 256  # the least that a run is assumed to need


@dataclass(frozen=True)
class EngineOptions:
    """The loop's keyword arguments."""

    context: int | None = None
    batch_size: int = DEFAULT_BATCH
    prefill_chunk: int | None = None
    cache_tokens: int | None = None
    share_prefixes: bool = False
    lookup_texts: tuple[str, ...] = field(default=(), repr=False)  # the contents of lookup.corpus
    lookup_memory: int = USUAL_MEMORY  # tokens of earlier replies, which only a loop that shares prefixes keeps
    most_tokens: int | None = None  # up to which loading enlarges `cache_tokens`, and an unset `context`, if they fit

    def __post_init__(self) -> None:
        check_least("context", self.context, 2)
        check_least("batch_size", self.batch_size, 1)
        check_least("prefill_chunk", self.prefill_chunk, 1)
        check_least("cache_tokens", self.cache_tokens, 1)
        check_range("lookup.memory", self.lookup_memory, 0, MOST_MEMORY)

    def capacity(self, context: int, chunk: int, span: int, drafts: int, scratch: int) -> Capacity:
        """Sizes the store: for `cache_tokens`, but for at least one whole request, and at most what all can fill.

        A round has that many `drafts`, or any tree, and the drafter writes to `scratch` slots past the text.
        """
        each, requests = pages_for(context + scratch, span), self.batch_size
        wanted = pages_for(self.cache_tokens, span) if self.cache_tokens else requests * each
        pages = max(each, min(wanted, requests * each))
        checkpoints = requests + max(requests, LEAST_CHECKPOINTS) if self.share_prefixes else 0
        return Capacity(
            pages, span, requests, chunk, 1 + max(drafts, scratch, MOST_NODES), checkpoints, requests * (1 + drafts)
        )

    @property
    def least(self) -> "EngineOptions":
        """The options that a run cannot do without. Caches take memory as they fill, but a server's will fill."""
        return self if self.cache_tokens else replace(self, batch_size=1, context=self.context or SHORT_CONTEXT)
