"""A peer's library in a process of its own, where its threads and its aborts cannot reach ours.

python llama_worker.py LIBRARY MODEL CONTEXT THREADS BLANK_ROWS IS_IK

Each line of input is JSON: a setting's flags, a position to rewind to, and passes of [tokens, whether every row needs
logits]. The answer is a line with the seconds of each pass. Each setting has its own cache, and no passes frees it.
A recurrent state cannot be cut back, so it is restored from a copy that was made after the text's first pass.
"""

import ctypes
import json
import os
import sys
import time
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from typing import Any

UNSET = -1  # in the enums of both projects
ROPE_WORDS = 8  # the settings of RoPE and of defragmenting, between a context's enums and its callback
# The scheduler asks this which of a graph's nodes to stop at, and then whether to go on. So only the first is computed.
SKIP = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)(lambda _node, asking, _data: asking)


class Options(ctypes.Structure):
    """Room for a model's or a context's parameters, whose layouts change between releases."""

    _fields_ = (("words", c_int32 * 256),)

    def after_unset(self, count: int) -> int:
        """Returns the word after so many enums that start unset: RoPE scaling, pooling, attention, flash attention."""
        at = next((at for at in range(count, 32) if self.words[at - count : at] == [UNSET] * count), None)
        if at is None:
            sys.exit("error: this build's context lacks the enums that are expected")
        return at

    def skip_graphs(self, enums_end: int) -> None:
        at = enums_end + ROPE_WORDS
        c_void_p.from_buffer(self, 4 * (at + at % 2)).value = ctypes.cast(SKIP, c_void_p).value


class IkModel(ctypes.Structure):
    """The start of ik_llama.cpp's `llama_model_params`."""

    _fields_ = (
        ("devices", c_void_p),
        *((name, c_int32) for name in ("gpu_layers", "mla")),
        ("placement", c_int32 * 9),
        *((name, c_int32) for name in ("ubatch", "attention_batch")),
        ("types", c_int32 * 12),
        ("pointers", c_void_p * 7),
        *((name, c_bool) for name in ("vocab_only", "mmap", "mlock", "check", "repack")),
    )
    DEFAULTS = ("ubatch", 512), ("attention_batch", 256), ("vocab_only", False), ("mmap", True), ("repack", False)


class IkContext(ctypes.Structure):
    """The start of ik_llama.cpp's `llama_context_params`."""

    _fields_ = (
        *((name, c_int32) for name in ("seed", "length", "batch", "ubatch")),
        ("threads_and_rope", c_int32 * 16),
        ("callback", c_void_p * 2),
        ("types", c_int32 * 13),
        *((name, c_bool) for name in ("all_logits", "embeddings", "offload", "flash")),
        *((name, c_int32) for name in ("mla", "attention_batch")),
        ("fusions", c_bool * 5),
        *((name, c_bool) for name in ("reuse", "sparse")),
    )
    DEFAULTS = ("ubatch", 512), ("flash", True), ("attention_batch", 256), ("reuse", True), ("sparse", False)


def viewed(options: Options, layout: Any) -> Any:
    """The defaults show whether the fields are where we take them to be."""
    view = layout.from_buffer(options)
    if any(getattr(view, name) != value for name, value in layout.DEFAULTS):
        sys.exit("error: this build's parameters are not laid out as in ik_llama.cpp 8337e4cd3")
    return view


class Batch(ctypes.Structure):
    """The struct `llama_batch`. Only the fork reads the last three fields."""

    _fields_ = (
        ("count", c_int32),
        *((name, c_void_p) for name in ("tokens", "embeddings", "positions", "sequence_counts", "sequences", "logits")),
        *((name, c_int32) for name in ("first_position", "stride", "sequence")),
    )


class Library:
    """llama.cpp's C API, with the models and contexts that are open."""

    free_model = "llama_model_free"

    def __init__(self, path: str, model: str, length: int, threads: int, blank: int) -> None:
        self.library, self.path = ctypes.CDLL(path), model
        self.length, self.threads, self.blank = length, threads, blank
        self.models: dict[bool, c_void_p] = {}  # by whether the weights are repacked
        self.contexts: dict[str, c_void_p] = {}
        self.copies: dict[str, Any] = {}
        if hasattr(self.library, "ggml_backend_load_all"):
            self.call("ggml_backend_load_all", None)
        self.call("llama_backend_init", None)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(self.library, name)
        function.restype = result
        return function(*arguments)

    def set_model(self, options: Options, setting: str) -> None:
        pass

    def set_context(self, options: Options, setting: str) -> int:
        """Returns the word after the enums."""
        options.words[0] = options.words[1] = self.length  # the context's length, and the most rows in a call
        options.words[(end := options.after_unset(4)) - 1] = "-fa on" in setting
        return end

    def cut(self, context: c_void_p, position: int) -> bool:
        return bool(self.call("llama_memory_seq_rm", c_bool, self.memory(context), 0, position, -1))

    def memory(self, context: c_void_p) -> c_void_p:
        return c_void_p(self.call("llama_get_memory", c_void_p, context))

    def holds(self, context: c_void_p, rows: int) -> bool:
        return bool(self.call("llama_memory_seq_pos_max", c_int32, self.memory(context), 0) == rows - 1)

    def model(self, setting: str) -> c_void_p:
        if (repacked := "-rtr" in setting) not in self.models:
            self.set_model(options := self.call("llama_model_default_params", Options), setting)
            if not (model := self.call("llama_model_load_from_file", c_void_p, c_char_p(self.path.encode()), options)):
                sys.exit(1)
            self.models[repacked] = c_void_p(model)
        return self.models[repacked]

    def new_context(self, setting: str, skips: bool = False) -> c_void_p:
        enums_end = self.set_context(options := self.call("llama_context_default_params", Options), setting)
        if skips:
            options.skip_graphs(enums_end)
        if not (context := c_void_p(self.call("llama_init_from_model", c_void_p, self.model(setting), options))):
            sys.exit(1)
        self.call("llama_set_n_threads", None, context, self.threads, self.threads)
        return context

    def context(self, setting: str) -> c_void_p:
        """The blank rows come from a context that skips its graphs. That one's callback would slow a timing."""
        if setting not in self.contexts:
            if self.blank:
                self.decode(skipping := self.new_context(setting, skips=True), 0, [0] * self.blank, False)
                rows = self.copy_of(skipping)
                self.call("llama_free", None, skipping)
            self.contexts[setting] = self.new_context(setting)
            if self.blank:
                self.restore(self.contexts[setting], rows)
        return self.contexts[setting]

    def release(self, setting: str) -> None:
        self.call("llama_free", None, self.contexts.pop(setting))
        self.copies.pop(setting, None)
        for repacked in self.models.keys() - {"-rtr" in other for other in self.contexts}:
            self.call(self.free_model, None, self.models.pop(repacked))

    def decode(self, context: c_void_p, position: int, tokens: list[int], every_row: bool) -> float:
        ids, flags = (c_int32 * len(tokens))(*tokens), (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        batch = Batch(len(tokens), ctypes.addressof(ids), first_position=position, stride=1)
        batch.logits = ctypes.addressof(flags) if every_row else None
        began = time.perf_counter()
        if status := self.call("llama_decode", c_int32, context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        self.call("llama_synchronize", None, context)
        return time.perf_counter() - began

    def copy_of(self, context: c_void_p) -> Any:
        """The last argument of the state's functions is the fork's flags."""
        copy = ctypes.create_string_buffer(self.call("llama_state_seq_get_size", c_size_t, context, 0, 0))
        self.call("llama_state_seq_get_data", c_size_t, context, copy, c_size_t(len(copy)), 0, 0)
        return copy

    def restore(self, context: c_void_p, copy: Any) -> None:
        self.call("llama_state_seq_set_data", c_size_t, context, copy, c_size_t(len(copy)), 0, 0)

    def run(self, setting: str, position: int, passes: list[tuple[list[int], bool]]) -> list[float]:
        context, model, seconds = self.context(setting), self.model(setting), []
        recurs = any(self.call(f"llama_model_is_{kind}", c_bool, model) for kind in ("recurrent", "hybrid"))
        if not self.cut(context, 0 if recurs else position):
            sys.exit(f"error: its cache cannot be cut back to position {position}")
        if recurs and position:
            self.restore(context, self.copies[setting])
        if not self.holds(context, position):
            sys.exit(f"error: its cache did not go back to position {position}")
        for tokens, every_row in passes:
            seconds.append(self.decode(context, position, tokens, every_row))
            if recurs and not position:
                self.copies[setting] = self.copy_of(context)
            position += len(tokens)
        return seconds


class IkLibrary(Library):
    """ik_llama.cpp's C API, which has the names and layouts of an older llama.cpp, and fields of its own."""

    free_model = "llama_free_model"

    def set_model(self, options: Options, setting: str) -> None:
        model = viewed(options, IkModel)
        model.repack, model.mmap = "-rtr" in setting, "-rtr" not in setting
        # Its programs give the model the context's way of running latent attention, which is not the model's default.
        model.mla = viewed(self.call("llama_context_default_params", Options), IkContext).mla

    def set_context(self, options: Options, setting: str) -> int:
        context = viewed(options, IkContext)
        context.length = context.batch = self.length
        context.flash, context.sparse = "-fa on" in setting, "-dsa" in setting
        return options.after_unset(3)

    def cut(self, context: c_void_p, position: int) -> bool:
        if not position:
            self.call("llama_kv_cache_clear", None, context)
        return not position or bool(self.call("llama_kv_cache_seq_rm", c_bool, context, 0, position, -1))

    def holds(self, context: c_void_p, rows: int) -> bool:
        """An empty cache says that its last position is 0."""
        return bool(self.call("llama_kv_cache_seq_pos_max", c_int32, context, 0) == max(rows - 1, 0))


def main(path: str, model: str, *sizes: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the fork prints some of its log on standard output
    *numbers, is_ik = map(int, sizes)
    library = (IkLibrary if is_ik else Library)(path, model, *numbers)
    for line in sys.stdin:
        setting, position, passes = json.loads(line)
        if not passes:
            library.release(setting)
        print(json.dumps(library.run(setting, position, passes) if passes else []), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
