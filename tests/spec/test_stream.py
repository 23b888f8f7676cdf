import random

import tokenizers

from spec.engine.stream import TextStream
from target.tokenizer import Tokenizer


def test_streamed_text_only_grows_and_ends_before_the_first_stop(llama):
    tokenizer, rng = Tokenizer(llama), random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("ab é日🙂", k=20))
        stops = ["".join(rng.choices("ab é日🙂", k=3)) for _ in range(rng.randint(0, 3))]
        stream, shown = TextStream(tokenizer, stops), ""
        for token in tokenizer.encode(text):
            stopped = stream.push(token)
            assert stream.text.startswith(shown) and "\ufffd" not in stream.text
            shown = stream.text
            if stopped:
                break
        stream.close()
        assert stream.text == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def test_a_stray_byte_after_a_whole_character(tmp_path):
    """A byte-fallback decoder then takes back the character."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<0xC3>": 0, "<0xA9>": 1, "<0xFF>": 2, "a": 3}, "a"))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.save(str(tmp_path / "tokenizer.json"))
    stream = TextStream(Tokenizer(tmp_path), ["aa"])
    assert [stream.push(token) for token in (0, 1, 2, 3, 3)] == [False] * 4 + [True]
