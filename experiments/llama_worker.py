"""llama.cpp's library in a process of its own, where its threads and its aborts cannot reach ours.

python llama_worker.py LIBRARY MODEL CONTEXT THREADS

Each line of input is JSON: whether to use flash attention, a position to rewind to, and passes of [tokens, whether
every row needs logits]. The answer is a line with the seconds of each pass. Each setting has its own cache.
A recurrent state cannot be cut back, so it is restored from a copy that was made after the text's first pass.
"""

import ctypes
import functools
import json
import sys
import time
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from typing import Any

UNSET = 0xFFFFFFFF  # the -1 of llama.cpp's enums


class Options(ctypes.Structure):
    """Room for llama.cpp's model or context parameters, whose layouts change between releases.

    A context's parameters begin with its length.
    """

    _fields_ = (("words", ctypes.c_uint32 * 256),)

    def set_flash_attention(self, on: bool) -> None:
        """It is the last of four enums that start unset, after those of RoPE scaling, pooling and attention."""
        at = next((at for at in range(3, 32) if self.words[at - 3 : at + 1] == [UNSET] * 4), None)
        if at is None:
            sys.exit("error: this build's context has no flash_attn_type where it is expected")
        self.words[at] = on


class Batch(ctypes.Structure):
    """llama.cpp's `llama_batch` struct."""

    _fields_ = (
        ("count", c_int32),
        *((name, c_void_p) for name in ("tokens", "embeddings", "positions", "sequence_counts", "sequences", "logits")),
    )


def main(path: str, model_path: str, length: str, threads: str) -> None:
    library = ctypes.CDLL(path)

    def call(name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(library, name)
        function.restype = result
        return function(*arguments)

    call("ggml_backend_load_all", None)
    call("llama_backend_init", None)
    options = call("llama_model_default_params", Options)
    model = c_void_p(call("llama_model_load_from_file", c_void_p, c_char_p(model_path.encode()), options))

    @functools.cache
    def context_with(flash: bool) -> c_void_p:
        options = call("llama_context_default_params", Options)
        options.words[0] = options.words[1] = int(length)  # the context's length, and the most rows in a call
        options.set_flash_attention(flash)
        if not (context := c_void_p(model.value and call("llama_init_from_model", c_void_p, model, options))):
            sys.exit(1)
        call("llama_set_n_threads", None, context, int(threads), int(threads))
        return context

    def run(context: c_void_p, tokens: list[int], every_row: bool) -> float:
        ids, flags = (c_int32 * len(tokens))(*tokens), (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        batch = Batch(len(tokens), ctypes.addressof(ids), logits=ctypes.addressof(flags) if every_row else None)
        began = time.perf_counter()
        if status := call("llama_decode", c_int32, context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        call("llama_synchronize", None, context)
        return time.perf_counter() - began

    def copy_of(context: c_void_p) -> "ctypes.Array[ctypes.c_char]":
        copy = ctypes.create_string_buffer(call("llama_state_seq_get_size", c_size_t, context, 0))
        call("llama_state_seq_get_data", c_size_t, context, copy, c_size_t(len(copy)), 0)
        return copy

    recurs = any(call(f"llama_model_is_{kind}", c_bool, model) for kind in ("recurrent", "hybrid") if model)
    copies: dict[bool, Any] = {}
    for line in sys.stdin:
        flash, position, passes = json.loads(line)
        memory = c_void_p(call("llama_get_memory", c_void_p, context := context_with(flash)))
        if not call("llama_memory_seq_rm", c_bool, memory, 0, 0 if recurs else position, -1):
            sys.exit(f"error: its cache cannot be cut back to position {position}")
        if recurs and position:
            call("llama_state_seq_set_data", c_size_t, context, copies[flash], c_size_t(len(copies[flash])), 0)
        if call("llama_memory_seq_pos_max", c_int32, memory, 0) != position - 1:
            sys.exit(f"error: its cache did not go back to position {position}")
        seconds = [run(context, *passes[0])]
        if recurs and not position:
            copies[flash] = copy_of(context)
        print(json.dumps(seconds + [run(context, *entry) for entry in passes[1:]]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
