import random

import pytest
import tokenizers
from gguf.vocab import bytes_to_unicode
from tokenizers import decoders, models

from spec.engine.stream import ReplyStream, TextStream
from spec.reply.format import ReplyFormat
from spec.reply.parser import ReplyParser
from target.text.tokenizer import Tokenizer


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


def byte_level():
    """Returns a tokenizer and its tokens' bytes. Some tokens hold parts of two characters."""
    spellings = [
        *(bytes([byte]) for byte in range(256)),
        b" Lima",
        b"\xa9a",
        b"a\xe6\x97",
        b"\x99\x82\xf0",
        b"\xef\xbf\xbd",
    ]
    pieces = ["".join(bytes_to_unicode()[byte] for byte in spelling) for spelling in spellings]
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(["<café>"])
    return backend, [*spellings, "<café>".encode()]


def sentence_piece(decoder):
    """It has no token `a`."""
    pieces = ["\u2581Lima", "\u2581", "\u2581\u2581", "is", "é", "\ufffd", "\u2581日", "<s>"]
    vocab = [*(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(vocab)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(decoder)
    return backend, [*(bytes([byte]) for byte in range(256)), *(p.replace("\u2581", " ").encode() for p in pieces)]


VOCABULARIES = {
    "byte-level": byte_level,
    "llama": lambda: sentence_piece(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    ),
    "metaspace": lambda: sentence_piece([decoders.Metaspace(), decoders.ByteFallback()]),
}


@pytest.fixture(params=VOCABULARIES)
def vocabulary(request, tmp_path):
    backend, spellings = VOCABULARIES[request.param]()
    backend.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(tmp_path), spellings


def test_text_is_the_utf8_of_the_tokens_bytes_whole_and_streamed(vocabulary):
    (tokenizer, spellings), rng = vocabulary, random.Random(0)
    runs = [*([id] for id in range(256, len(spellings))), *(text.encode() for text in "a é日🙂"), b"\xa1", b"\xf0\x9f"]
    for _ in range(300):
        tokens = [id for _ in range(rng.randint(1, 8)) for id in rng.choice([*runs, [rng.randrange(256)]])]
        whole = b"".join(spellings[id] for id in tokens).decode(errors="replace")
        for stream in (TextStream(tokenizer, ()), ReplyStream(tokenizer, ReplyParser(ReplyFormat()))):
            data = b""
            for token in tokens:
                stream.push(token)
                data += spellings[token]
                assert whole.startswith(stream.text) and len(stream.text) >= len(data.decode(errors="replace")) - 2
            stream.close()
            assert stream.text == whole


def test_a_token_starts_at_the_character_of_its_first_byte(vocabulary):
    stream = TextStream(vocabulary[0], ())
    for byte in b"a\xe6\x97\xa5\xe6b\xa1c":
        stream.push(byte)
    assert stream.text == "a日\ufffdb\ufffdc" and stream.starts == [0, 1, 1, 1, 2, 3, 4, 5]


def test_stray_bytes_stream_at_once_and_are_each_decoded_once(vocabulary):
    """So the time is linear in their number."""
    stream, decoded = TextStream(vocabulary[0], ["never"]), []
    decode = stream.decoder._buffer_decode
    stream.decoder._buffer_decode = lambda data, *rest: decoded.append(len(data)) or decode(data, *rest)
    for count in range(1, 3001):
        assert not stream.push(0xA1) and len(stream.text) == count
    assert sum(decoded) == 3000
