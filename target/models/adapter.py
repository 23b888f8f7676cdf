"""Any causal model of transformers as a target. It uses our paged KV cache, so that rejected drafts can rewind."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor

from target.base.errors import UserError, last_line
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.kernels.reference.deepseek import slots_of
from target.models.adaptable import import_transformers
from target.models.architecture import EMBEDDING, HEAD, Architecture, PreNorm
from target.models.target import Link, Target
from target.state.pools import Pool
from target.state.store import Cache, Store
from target.step.batch import PAGE_SIZE, Batch
from target.step.piecewise import PiecewiseCapture

NO_WINDOW = 1 << 20
PROBE, PROBE_ERROR = 6, 0.05  # tokens; the share of the logits' spread by which a rewound pass may differ
LARGEST_WEIGHT = 2.0**64  # the square of any larger one overflows
NOTE = "The target runs in transformers. Its slow baseline flatters the speedup, and a near-tie may change the text."

Past = Sequence[tuple[Tensor, Tensor]]  # each layer's keys and values, [rows, heads, dim]


def read_model(checkpoint: Checkpoint, exact: bool) -> Any:
    """Loads the model in transformers, only from safetensors, and never with the checkpoint's own code."""
    kind, transformers = checkpoint.config.get("model_type", str), import_transformers(checkpoint.config)
    dtype = "auto" if torch.cuda.is_available() and not exact else torch.float32
    options = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.path, dtype=dtype, output_loading_info=True, **options
        )
    except Exception as error:  # transformers raises every type
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise checkpoint.config.error(f"transformers cannot load this {kind!r} as a causal model: {reason}") from error
    if missing := sorted(found["missing_keys"]):
        raise checkpoint.config.error(
            f"this {kind!r} model lacks {missing[0]}. Take config and weights from one model."
        )
    expose_overflows(model.eval().requires_grad_(False))
    return model


def expose_overflows(model: torch.nn.Module) -> None:
    """Makes infinite and huge weights NaN, which no norm or soft cap can hide from the logits."""
    for weight in (w for w in model.parameters() if w.is_floating_point() and w.itemsize > 1 and w.numel()):
        if max(abs(float(end)) for end in weight.aminmax()) >= LARGEST_WEIGHT:
            weight.masked_fill_(weight.abs().float() >= LARGEST_WEIGHT, torch.nan)


class Foreign(PreNorm):
    """A model that transformers runs. It adds its embedding and head to the checkpoint, under names drafters know."""

    tree_obstacle = "A target that transformers runs cannot verify a tree. Use policy=auto or policy=fixed."
    native = False

    def __init__(self, checkpoint: Checkpoint, exact: bool) -> None:
        self.model = model = read_model(checkpoint, exact)
        self.cache_class = import_transformers(checkpoint.config).DynamicCache
        ends = {EMBEDDING: model.get_input_embeddings().weight, HEAD: model.get_output_embeddings().weight}
        checkpoint.weights |= {f"{name}.weight": Weight.of(tensor) for name, tensor in ends.items()}
        self.vocab, self.hidden = ends[HEAD].shape
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or NO_WINDOW
        self.tied, self.floats = False, 0
        kind = checkpoint.config.get("model_type", str)
        try:
            model(torch.arange(1, PROBE + 1)[None], use_cache=False)
        except Exception as error:  # transformers raises every type
            raise checkpoint.config.error(f"transformers cannot run this {kind!r}: {last_line(error)}") from error
        try:
            self.depth, self.layers = self._probe()
        except Exception as error:  # a model that wants another kind of cache fails in its own way
            raise checkpoint.config.error(
                f"the cache of a {kind!r} model cannot rewind, as it has recurrent or other state besides keys and "
                "values. This engine keeps only those, so hybrid and recurrent models are not supported, even with "
                "drafter=none. Use a model with attention in every layer."
            ) from error

    def _probe(self) -> tuple[int, list[list[Pool]]]:
        """Returns the depth and each layer's pools, after checking that a pass from a rewound KV cache agrees."""
        tokens, half = torch.arange(1, PROBE + 1), PROBE // 2
        whole, states, past = self.run(tokens, [])
        rewound = self.run(tokens[half:], [(keys[:half], values[:half]) for keys, values in past])[0]
        if getattr(self.model, "_is_stateful", False) or (rewound - whole[half:]).std() > PROBE_ERROR * whole.std():
            raise ValueError("it keeps other state")
        return len(states) - 1, [[Pool(part.shape[1], part.shape[2]) for part in layer] for layer in past]

    def run(self, tokens: Tensor, past: Past) -> tuple[Tensor, list[Tensor], Past]:
        """Returns the logits, the hidden states, and the keys and values of these rows."""
        cache, start = self.cache_class(), len(past[0][0]) if past else 0
        for layer, parts in enumerate(past if start else []):
            cache.update(*(part.transpose(0, 1)[None] for part in parts), layer)
        seen = tokens.new_ones(1, start + len(tokens))
        out = self.model(
            tokens[None], attention_mask=seen, past_key_values=cache, use_cache=True, output_hidden_states=True
        )
        rows = [(n.keys[0, :, start:].transpose(0, 1), n.values[0, :, start:].transpose(0, 1)) for n in cache.layers]
        return out.logits[0].float(), [state[0].float() for state in out.hidden_states], rows

    def pools(self, layer: int) -> list[Pool]:
        """The last layers may have none, as in Gemma 4, where they read an earlier layer's."""
        return self.layers[layer] if layer < len(self.layers) else []

    def caveats(self) -> list[str]:
        return [NOTE]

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
        architecture.model.to(kernels.device)

    def _pools_in(self, store: Store) -> list[list[Tensor]]:
        empty = partial(self.kernels.empty, store.capacity.pages * PAGE_SIZE, dtype=self.architecture.model.dtype)
        layers = [[empty(pool.heads, pool.dim) for pool in pools] for pools in self.architecture.layers]
        store.adopt(chain(*layers))
        return layers

    def normed(self, states: Tensor) -> Tensor:
        """transformers gives its last hidden state after the final norm."""
        return states

    final_norm = normed

    def forward(self, batch: Batch, cache: Cache, taps: Sequence[int] = ()) -> tuple[Tensor | None, Tensor | None]:
        logits, tapped = [], []
        for line, pages in enumerate(batch.pages[: int(batch.ranges[-1, 0]) + 1]):
            rows = batch.ranges[:, 0] == line
            earlier = slots_of(pages, torch.arange(int(batch.positions[rows][0]), device=pages.device))
            found, states, fresh = self.architecture.run(
                batch.tokens[rows], [(k[earlier], v[earlier]) for k, v in cache.layers]
            )
            for pools, parts in zip(cache.layers, fresh, strict=True):
                for pool, part in zip(pools, parts, strict=True):
                    pool[batch.slots[rows]] = part
            logits.append(found.where(found.any(1, keepdim=True), torch.nan))  # a norm that overflows gives zeros
            tapped += [torch.cat([states[tap] for tap in taps], 1)] if taps else []
        wanted = torch.cat(logits)[batch.logit_rows] if len(batch.logit_rows) else None
        return wanted, torch.cat(tapped) if taps else None
