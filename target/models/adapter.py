"""Any model that transformers can generate text with, as a target.

One that keeps only keys and values uses our paged KV cache, so that drafts can rewind. Any other keeps its own.

Some models, such as Mamba 1 and Jamba, go on from a cache only a token at a time, so a prompt is slow past
`prefill_chunk`. One that reads its prompt in both directions gives transformers' text only if the prompt is one chunk.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor

from target.base.errors import UserError
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.kernels.reference.deepseek import slots_of
from target.models.adaptable import failure, import_transformers, kind_of, own_code_note, rewind_obstacle
from target.models.architecture import EMBEDDING, HEAD, Architecture, PreNorm
from target.models.own_cache import OwnCache, OwnCaches, Reader, Rows, rows_of
from target.models.target import Link, Target
from target.state.pools import Pool
from target.state.store import Cache, Store
from target.step.batch import PAGE_SIZE, Batch
from target.step.piecewise import PiecewiseCapture

NO_WINDOW = 1 << 20
TEXT = {r"^model\.language_model\.": "model."}  # from a multimodal model's tensor names to its language model's
CONTEXT_KEYS = "max_position_embeddings", "max_seq_len"
PROBE, HALF = [1, 2, 3, 4, 5, 6], 3  # the tokens on which a model's ways of reading a text are compared
PROBE_ERROR, FLOAT32_ERROR = 0.05, 1e-4  # the shares of the logits' spread by which those may differ
LARGEST_WEIGHT = 2.0**64  # the square of any larger one overflows
NOTE = "The target runs in transformers. Its slow baseline flatters the speedup, and a near-tie may change the text."
OTHER_STATE = "its cache in transformers is not a key and a value for each token, so the engine cannot rewind it"
LOOKS_AHEAD = "This model reads a prompt in both directions. Its text is transformers' only if the prompt is one chunk."

Past = Sequence[tuple[Tensor, Tensor]]  # each layer's keys and values, [rows, heads, dim]


def read_model(checkpoint: Checkpoint, exact: bool) -> Any:
    """Loads the model in transformers, only from safetensors, and never with the checkpoint's own code."""
    config, (model_class, parsed) = checkpoint.config, kind_of(checkpoint.config)
    options: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
    options["dtype"] = "auto" if torch.cuda.is_available() and not exact else torch.float32
    options["attn_implementation"] = None  # a config may name one that needs a GPU, or code from the hub
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # so that we can name the tensor
    try:
        try:
            model, found = model_class.from_pretrained(checkpoint.path, **options)
        except ImportError:  # text can do without a vision tower that needs another package, as Gemma 3n's does
            text, causal = parsed.get_text_config(), import_transformers(config).MODEL_FOR_CAUSAL_LM_MAPPING
            if text is parsed or type(text) not in causal:
                raise
            model, found = causal[type(text)].from_pretrained(checkpoint.path, config=text, key_mapping=TEXT, **options)
    except Exception as error:  # transformers raises every type
        raise failure(config, "load", error) from error
    problems = [f"lacks {name}" for name in sorted(found["missing_keys"])]
    problems += [f"has {name} as {[*stored]}, not {[*due]}" for name, stored, due in sorted(found["mismatched_keys"])]
    if problems:
        raise config.error(
            f"this {config.get('model_type', str)!r} model {problems[0]}. "
            f"Take config and weights from one model.{own_code_note(config)}"
        )
    expose_overflows(model.eval().requires_grad_(False))
    return model


def expose_overflows(model: torch.nn.Module) -> None:
    """Makes infinite and huge weights NaN, which no norm or soft cap can hide from the logits."""
    for weight in (w for w in model.parameters() if w.is_floating_point() and w.itemsize > 1 and w.numel()):
        if max(abs(float(end)) for end in weight.aminmax()) >= LARGEST_WEIGHT:
            weight.masked_fill_(weight.abs().float() >= LARGEST_WEIGHT, torch.nan)


def agrees(logits: Tensor, expected: Tensor, share: float = PROBE_ERROR) -> bool:
    """NaN passes, as the first request reports it for what it is."""
    return not (logits - expected).std() > share * expected.std()


class Foreign(PreNorm):
    """A model that transformers runs. It adds its embedding and head to the checkpoint, under names drafters know."""

    tree_obstacle = "A target that transformers runs cannot verify a tree. Use policy=auto or policy=fixed."
    native = False

    def __init__(self, checkpoint: Checkpoint, exact: bool, drafts: bool = True) -> None:
        config = checkpoint.config
        self.model = model = read_model(checkpoint, exact)
        self.cache_class, self.rewind_obstacle = import_transformers(config).DynamicCache, rewind_obstacle(config)
        try:
            ends = {EMBEDDING: model.get_input_embeddings().weight, HEAD: model.get_output_embeddings().weight}
            self.reader = Reader(model, self.cache_class)
            plain = model(torch.tensor([PROBE]), use_cache=False, output_hidden_states=True)
            whole = self.reader.read(OwnCache(), PROBE, len(PROBE))[0]
            self.causal = agrees(self.reader.read(cache := OwnCache(), PROBE[:HALF], HALF)[0], whole[:HALF])
            self.reader.read(cache, PROBE[-1:])  # so that decoding fails or warns now, and not in the midst of a text
        except Exception as error:  # transformers raises every type
            raise failure(config, "generate text with", error) from error
        checkpoint.weights |= {f"{name}.weight": Weight.of(tensor) for name, tensor in ends.items()}
        self.vocab, self.hidden = whole.shape[1], ends[HEAD].shape[1]
        self.depth, self.tied, self.floats = len(plain.hidden_states) - 1, False, 0
        self.layers: list[list[Pool]] = []  # empty if each text has a cache of transformers' own
        self.rewind_obstacle = self.rewind_obstacle or self._probe_pages(whole[HALF:])
        self._set_context(drafts)
        self.reader.takes_chunks = bool(self.layers) or self._takes_chunks(whole[HALF:])

    def _probe_pages(self, expected: Tensor) -> str | None:
        """Notes each layer's pools if a pass from a rewound KV cache gives these logits, or returns the obstacle."""
        tokens = torch.tensor(PROBE)
        with suppress(Exception):  # a model that wants another kind of cache fails in its own way
            past = self.run(tokens, [])[1]
            (logits, _), _ = self.run(tokens[HALF:], [(keys[:HALF], values[:HALF]) for keys, values in past], HALF)
            if past and agrees(logits, expected):
                self.layers = [[Pool(part.shape[1], part.shape[2]) for part in layer] for layer in past]
        return None if self.layers else OTHER_STATE

    def _takes_chunks(self, expected: Tensor) -> bool:
        """Some models, such as Mamba, start afresh when they are given several tokens, whatever their cache holds."""
        limit = FLOAT32_ERROR if self.model.dtype == torch.float32 else PROBE_ERROR
        with suppress(Exception):  # and others fail
            self.reader.read(cache := OwnCache(), PROBE[:HALF])
            return agrees(self.reader.read(cache, PROBE[HALF:], HALF)[0], expected, limit)
        return False

    def _set_context(self, drafts: bool) -> None:
        """LongRoPE changes its factors at one length. transformers then reads the text again, which pages cannot."""
        text = self.model.config.get_text_config(decoder=True)
        lengths = (getattr(text, key, None) or 0 for key in CONTEXT_KEYS)
        self.context = next((length for length in lengths if length > 0), NO_WINDOW)
        rope = getattr(text, "rope_parameters", None) or {}
        if self.layers and rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
            if not drafts:
                self.layers = []
            elif (switch := rope["original_max_position_embeddings"]) < self.context:
                self.context = switch
                self.context_note = "This model's RoPE changes at that length, and only drafter=none can go past it."

    def run(self, tokens: Tensor, past: Past, wanted: int = 1, taps: Sequence[int] = ()) -> tuple[Rows, Past]:
        """Goes on from these keys and values, and also returns those of the new rows."""
        cache, start = self.cache_class(), len(past[0][0]) if past else 0
        for layer, parts in enumerate(past if start else []):
            cache.update(*(part.transpose(0, 1)[None] for part in parts), layer)
        given = {"attention_mask": tokens.new_ones(1, start + len(tokens)), "output_hidden_states": bool(taps)}
        positions = torch.arange(start, start + len(tokens), device=tokens.device)[None]
        given |= self.reader.accepted(position_ids=positions, logits_to_keep=wanted)
        out = self.model(tokens[None], cache=cache, use_cache=True, return_dict=True, **given)
        rows = [(n.keys[0, :, start:].transpose(0, 1), n.values[0, :, start:].transpose(0, 1)) for n in cache.layers]
        return rows_of(out, len(tokens), wanted, taps), rows

    def pools(self, layer: int) -> list[Pool]:
        """The last layers may have none, as in Gemma 4, where they read an earlier layer's."""
        return self.layers[layer] if layer < len(self.layers) else []

    def caveats(self) -> list[str]:
        return [NOTE] * bool(self.layers) + [LOOKS_AHEAD] * (not self.causal)

    def layer_shapes(self, layer: int) -> Shapes:
        raise UserError("The memory of a model that transformers runs cannot be planned, nor the model split.")

    def attention(self, *_: object) -> NoReturn:
        raise NotImplementedError("transformers runs the layers")

    mlp: Callable[..., NoReturn] = attention
    split_heads: Callable[..., NoReturn] = attention


class Adapted(Target):
    """A target whose forward pass runs in transformers. That reads values, so only sampling and drafts are recorded."""

    architecture: Foreign
    runs_on = "transformers"

    def __init__(self, architecture: Architecture, checkpoint: Checkpoint, kernels: Kernels) -> None:
        assert isinstance(architecture, Foreign)
        self.architecture, self.checkpoint, self.kernels = architecture, checkpoint, kernels
        self.weights, self.quant = Loader(checkpoint.weights, kernels), "none"
        self.label, self.standin, self.stages = checkpoint.label, False, []
        self.link = Link()
        self.piecewise = PiecewiseCapture(Kernels(device=kernels.device))
        self.head = self.weights.table(HEAD)
        if kernels.device.type != "cuda" and architecture.model.dtype != torch.float32:  # it was read for a GPU
            architecture.model.float()
        architecture.model.to(kernels.device)

    def _pools_in(self, store: Store) -> list[list[Tensor]]:
        if not self.architecture.layers:
            store.states.append(OwnCaches(self.architecture.reader, store.capacity.chunk))
            store.adopt(None)
            return []
        empty = partial(self.kernels.empty, store.capacity.pages * PAGE_SIZE, dtype=self.architecture.model.dtype)
        layers = [[empty(pool.heads, pool.dim) for pool in pools] for pools in self.architecture.layers]
        store.adopt(chain(*layers))
        return layers

    def normed(self, states: Tensor) -> Tensor:
        """transformers gives its last hidden state after the final norm."""
        return states

    final_norm = normed

    def forward(self, batch: Batch, cache: Cache, taps: Sequence[int] = ()) -> tuple[Tensor | None, Tensor | None]:
        own = next((state for state in cache.store.states if isinstance(state, OwnCaches)), None)
        logits, tapped = [], []
        for line, pages in enumerate(batch.pages[: int(batch.ranges[-1, 0]) + 1]):
            rows = batch.ranges[:, 0] == line
            tokens, start = batch.tokens[rows], int(batch.positions[rows][0])
            places = batch.logit_rows[rows[batch.logit_rows]] - int(rows.nonzero()[-1]) - 1  # counted from its end
            wanted = -int(places.min()) if len(places) else 1
            if own:
                found, states = own.read(int(pages[0]), start, tokens.tolist(), wanted, taps)
            else:
                earlier = slots_of(pages, torch.arange(start, device=pages.device))
                past = [(keys[earlier], values[earlier]) for keys, values in cache.layers]
                (found, states), fresh = self.architecture.run(tokens, past, wanted, taps)
                for pool, part in zip(chain(*cache.layers), chain(*fresh), strict=True):
                    pool[batch.slots[rows]] = part
            logits.append(found.where(found.any(1, keepdim=True), torch.nan)[places])  # an overflowed norm gives zeros
            if any(state.shape != (len(tokens), self.architecture.hidden) for state in states):
                raise UserError("transformers gives this model no hidden state of one size for each token, so no taps.")
            tapped += [torch.cat(states, 1)] if taps else []
        return torch.cat(logits) if len(batch.logit_rows) else None, torch.cat(tapped) if taps else None
