import random

from spec.stream import TextStream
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
