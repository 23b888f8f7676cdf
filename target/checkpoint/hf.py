"""A Hugging Face folder: config.json and safetensors. Opening it reads only the headers."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from target.base.errors import UserError
from target.base.files import read_json
from target.checkpoint.config import Config
from target.checkpoint.deepseek_v4 import from_release, has_v4_tensors, to_release
from target.checkpoint.fp4 import BLOCK, Fp4Weight
from target.checkpoint.fused import unfuse
from target.checkpoint.kinds import FLOATS, QUANTIZED
from target.checkpoint.nested import RENAMED, TextNames, text_config
from target.checkpoint.stacks import unstacked
from target.checkpoint.weight import File, Weight

Shapes = dict[str, tuple[int, ...]]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER = 100_000_000  # the format's own limit
KINDS = {name: name.lower() for name in "F64 F32 F16 BF16 I64 I32 BOOL".split()} | {"F8_E4M3": "fp8"}
# The types that other quantizers pack into. Only transformers reads them, so each is known here just by its width.
OPAQUE = dict.fromkeys("U8 I8 F8_E5M2".split(), "i8") | {"F8_E8M0": "e8m0"}
OPAQUE |= {"I16": "i16", "U16": "i16", "U32": "i32", "U64": "i64"}
IDS = "i32", "i64"
OTHER_FILES = "Use the model's BF16, FP8 or GGUF files."
SCALES = "_scale_inv"  # despite the name, FP8 values are multiplied by these


def read_header(path: Path, kinds: Mapping[str, str]) -> dict[str, Weight]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Fetch it; only safetensors weights are read.")
    size = path.stat().st_size
    damaged = f"{path} is truncated or is not a safetensors file ({size:,} bytes). Fetch it again."
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, MAX_HEADER):
            raise UserError(damaged)
        try:
            header = json.loads(file.read(start - 8))
            header.pop("__metadata__", None)
            entries: list[Any] = [
                (name, str(e["dtype"]), tuple(e["shape"]), *e["data_offsets"][:2]) for name, e in header.items()
            ]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(damaged) from error
    source, weights = File(path), {}
    for name, dtype, shape, *span in entries:
        if dtype == "U8" and dtype not in kinds and len(shape) == 4:  # a causal mask, as Pythia stores it
            dtype = "BOOL"
        if dtype not in kinds:
            raise UserError(f"{path}: {name} has type {dtype}, which is not supported. Use BF16, F16, F32 or FP8.")
        if len(span) != 2 or any(type(number) is not int or number < 0 for number in (*shape, *span)):
            raise UserError(damaged)
        weight = weights[name] = Weight(source, start + span[0], kinds[dtype], shape)
        if weight.size != span[1] - span[0]:
            raise UserError(f"{path}: the size of {name} does not fit its shape. The file is damaged; fetch it again.")
        if start + span[1] > size:
            raise UserError(f"{path} is truncated: it has {size:,} bytes, and {name} lies beyond. Fetch it again.")
    return weights


def some(items: list[str]) -> str:
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")


def weight_map(index: Path) -> dict[str, str]:
    """Returns the file of each tensor, or nothing if there is no index."""
    listed = Config(read_json(index), index).get("weight_map", dict) if index.exists() else {}
    return {name: str(file) for name, file in listed.items()}


def weight_files(index: Path, has_whole: bool) -> list[str]:
    """Returns the files that hold a folder's weights. As in transformers, a whole file overrules a stale index."""
    files = sorted(set(weight_map(index).values()))
    return files if WEIGHTS in files or (files and not has_whole) else [WEIGHTS]


def refuse_mlx(config: Config) -> None:
    for section in map(config.values.get, ("quantization", "quantization_config")):
        if isinstance(section, dict) and {"bits", "group_size"} <= section.keys() and "quant_method" not in section:
            raise config.error(
                f"its weights are in MLX's {section['bits']}-bit quantization, which only MLX reads. {OTHER_FILES}"
            )


def check_quantization(config: Config) -> None:
    refuse_mlx(config)
    config.section("quantization_config").require("quant_method", "fp8")


def attach_scales(weights: dict[str, Weight], config: Config, stored_name: Callable[[str], str]) -> None:
    """Gives each FP8 weight its scales. The stored type decides, as GLM's list of exceptions names absent tensors."""
    section = config.section("quantization_config")
    tile = section.items("weight_block_size", int, [128, 128], count=2)
    for name in [name for name, weight in weights.items() if weight.kind == "fp8"]:
        weight, scales = weights[name], weights.pop(name + SCALES, None)
        if scales is None or len(weight.shape) != 2 or min(tile) < 1:
            raise config.error(
                f"{stored_name(name)} has type F8_E4M3 but no block scales in {stored_name(name + SCALES)}. "
                "Use block-scaled FP8, or BF16."
            )
        shape = tuple(-(-size // step) for size, step in zip(weight.shape, tile, strict=True))
        if scales.shape != shape or scales.kind not in ("f32", "f16", "bf16", "e8m0"):
            raise config.error(
                f"{stored_name(name + SCALES)} should be floats of shape {list(shape)}, "
                f"one for each {tile[0]}x{tile[1]} tile. "
                "Take config.json and the weights from the same revision of the model."
            )
        weights[name] = replace(weight, scales=scales, tile=(tile[0], tile[1]))


def attach_fp4_scales(weights: dict[str, Weight], config: Config) -> None:
    for name in [name for name, weight in weights.items() if weight.kind == "i8" and ".experts." in name]:
        codes, exponents = weights.get(name), weights.pop(name + SCALES, None)
        if codes and name.endswith(".weight") and len(codes.shape) == 2:
            shape = codes.shape[0], 2 * codes.shape[1] / BLOCK
            if exponents is None or exponents.shape != shape or exponents.kind not in ("e8m0", "i8"):
                raise config.error(
                    f"{to_release(name)} is FP4, and {to_release(name + SCALES)} should hold an E8M0 scale for each "
                    f"{BLOCK} of its weights. Fetch the release again."
                )
            weights[name] = Fp4Weight.joining(codes, exponents)


class Checkpoint(Mapping[str, Tensor]):
    """A model's config and its tensors by name. Indexing reads a tensor; `weights` holds them unread."""

    unreadable: UserError | None = None  # why our kernels cannot read the weights, though transformers may
    released = False  # whether the files have DeepSeek V4's own names
    text_names: TextNames | None = None

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config = text_config(Config(read_json(folder / "config.json"), folder / "config.json"))
        kinds = KINDS | OPAQUE if "quantization_config" in self.config or "quantization" in self.config else KINDS
        files, places = weight_files(folder / INDEX, (folder / WEIGHTS).exists()), weight_map(folder / INDEX)
        self.weights: dict[str, Weight] = {}
        for file in files:  # of two tensors with one name, the index says which counts
            found = read_header(folder / file, kinds)
            self.weights |= {name: w for name, w in found.items() if name not in self or places.get(name, file) == file}
        if str(self.config.values.get("model_type")) in RENAMED:
            self.text_names = TextNames(self.config, self.weights)
            self.weights = self.text_names.presented(self.weights)
        if v4 := has_v4_tensors(self.config):
            self.released = any(".attn." in name for name in self.weights)
            self.weights = {from_release(name): weight for name, weight in self.weights.items()}
        try:
            check_quantization(self.config)
            attach_scales(self.weights, self.config, self.stored_name)
            if v4:
                attach_fp4_scales(self.weights, self.config)
        except UserError as error:
            self.unreadable = error
        self.weights = unstacked(self.weights)

    @property
    def label(self) -> str:
        return self.path.absolute().name

    def stored_name(self, name: str) -> str:
        return self.text_names.theirs(name) if self.text_names else to_release(name) if self.released else name

    def __getitem__(self, name: str) -> Tensor:
        return self.weights[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    def expect(self, shapes: Shapes, spare: Callable[[str], bool] = lambda name: False) -> None:
        """Fails unless the file holds just these tensors, apart from the `spare` ones. It splits fused ones to fit."""
        if self.unreadable:
            raise self.unreadable
        unfuse(self.weights, shapes)
        found = {name: weight.shape for name, weight in self.weights.items()}
        numbers = FLOATS | QUANTIZED
        problems = {
            "missing": [(name, "") for name in shapes if name not in found],
            "unused": [(name, "") for name in found if name not in shapes and not spare(name)],
            "not floats": [
                (name, "")
                for name in shapes
                if "." in name
                and name in found
                and self.weights[name].kind not in (IDS if "tid2eid" in name else numbers)
            ],
            "misshapen": [
                (name, f" is {list(found[name])}, not {list(shape)}")
                for name, shape in shapes.items()
                if found.get(name, shape) != shape
            ],
        }
        if lines := [
            f"  {problem}: {some([*dict.fromkeys(self.stored_name(name) + detail for name, detail in names)])}"
            for problem, names in problems.items()
            if names
        ]:
            remedy = "Take the config and the weights from the same revision of the model."
            if problems["not floats"] and "quantization_config" in self.config:
                remedy = f"Its 'quantization_config' packs them in a form that is not read here. {OTHER_FILES}"
            raise UserError("\n".join([f"The tensors in {self.path} do not match its config.", *lines, remedy]))
