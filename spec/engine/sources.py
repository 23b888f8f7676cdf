"""What lookup draws on beside a request's own text: its prediction, earlier replies, and the user's corpus."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from drafter.lookup.archive import Archive
from spec.engine.options import EngineOptions
from spec.engine.request import Request
from target.base.errors import UserError
from target.step.sampling import Sampling
from target.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LEAST_MATCH = 4  # among so many texts, a shorter match is mostly chance
TOKEN_CHARACTERS, PREDICTIONS = 8, 8  # an ample mean for a token; how many predictions stay tokenized
LEAD = 8  # of a prompt's last tokens, which are kept before its reply


class Sources:
    """A loop remembers replies if it shares prefixes, and by the same salts."""

    def __init__(self, tokenizer: Tokenizer, options: EngineOptions, context: int) -> None:
        self.context = context
        # A server checks a request on another thread first, and so no step waits for the tokenizer.
        self.tokenized = lru_cache(PREDICTIONS)(lambda text, salt: encoded([text], tokenizer, "A prediction")[0])
        remembers = options.share_prefixes and options.lookup_memory
        self.replies = Archive(options.lookup_memory, LEAST_MATCH) if remembers else None
        self.corpus = archive_of(options.lookup_texts, tokenizer) if options.lookup_texts else None

    def predicted(self, sampling: Sampling) -> Sequence[int]:
        """Returns as much of the prediction as an answer could hold."""
        if not sampling.prediction:
            return ()
        return self.tokenized(sampling.prediction[: TOKEN_CHARACTERS * self.context], sampling.cache_salt)

    def lend(self, request: Request) -> None:
        """Where the text depends on the drafts, earlier replies would keep a seed from repeating."""
        request.prediction = self.predicted(request.sampling)
        request.archives = [*filter(None, (self.replies if request.rule.keeps_text else None, self.corpus))]

    def remember(self, request: Request) -> None:
        if self.replies:
            self.replies.add(request.tokens[max(len(request.prompt_ids) - LEAD, 0) :], request.salt)

    @contextmanager
    def forgetful(self) -> Iterator[None]:
        """Within this, no reply is remembered or recalled."""
        replies, self.replies = self.replies, None
        try:
            yield
        finally:
            self.replies = replies


def encoded(texts: Sequence[str], tokenizer: Tokenizer, what: str) -> list[list[int]]:
    if not tokenizer.backend:
        raise UserError(f"{what} needs a tokenizer, and this checkpoint has none. Drop it.")
    valid = [text.encode(errors="replace").decode() for text in texts]
    return [encoding.ids for encoding in tokenizer.backend.encode_batch_fast(valid, add_special_tokens=False)]


def archive_of(corpus: Sequence[str], tokenizer: Tokenizer) -> Archive:
    texts = encoded(corpus, tokenizer, "lookup.corpus")
    archive = Archive(sum(map(len, texts)), LEAST_MATCH, shared=True)
    for tokens in texts:
        archive.add(tokens)
    log.info("Lookup also draws on lookup.corpus: %s tokens in %s files.", f"{archive.room:,}", f"{len(texts):,}")
    return archive
