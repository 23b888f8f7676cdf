"""The sizes of an engine, which the loop and the memory plan share."""

from dataclasses import dataclass, replace

from target.errors import check_least

DEFAULT_CONTEXT, DEFAULT_BATCH = 8192, 8
SHORT_CONTEXT = 256  # the least that a run is assumed to need


@dataclass(frozen=True)
class EngineOptions:
    """The loop's keyword arguments."""

    context: int | None = None
    batch_size: int = DEFAULT_BATCH
    prefill_chunk: int | None = None
    cache_tokens: int | None = None
    share_prefixes: bool = False

    def __post_init__(self) -> None:
        check_least("context", self.context, 2)
        check_least("batch_size", self.batch_size, 1)
        check_least("prefill_chunk", self.prefill_chunk, 1)
        check_least("cache_tokens", self.cache_tokens, 1)

    @property
    def least(self) -> "EngineOptions":
        """The options that a run cannot do without. Caches take memory as they fill, but a server's all at once."""
        return self if self.cache_tokens else replace(self, batch_size=1, context=self.context or SHORT_CONTEXT)
