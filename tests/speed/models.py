"""The table's models: where each is, and how to make a file that is missing."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from experiments.llama_cpp import find
from spec.loading.options import presets
from target.base.errors import UserError

CONVERTER, SOURCES = "convert_hf_to_gguf.py", ["*.json", "*.txt", "*.safetensors"]


class Model(NamedTuple):
    """A preset, or a file in the folder of models with the preset and the type that it is made from."""

    label: str
    preset: str | None
    file: str | None = None
    kind: str | None = None


MODELS = {
    "q4": Model("1.7B Q4_K_M", "smollm2_1_7b", "smollm2-1.7b-q4_k_m.gguf", "Q4_K_M"),
    "q8": Model("1.7B Q8_0", "smollm2_1_7b", "smollm2-1.7b-q8_0.gguf", "Q8_0"),
    "bf16": Model("1.7B bf16", "smollm2_1_7b", "smollm2-1.7b-bf16.gguf", "BF16"),
    "safetensors": Model("1.7B safetensors", "smollm2_1_7b"),
    "granite": Model("Granite Q4_K_M", "granite_moe", "granite-q4_k_m.gguf", "Q4_K_M"),
    "small": Model("135M Q8_0", "smollm2"),
    "small-file": Model("135M Q8_0", "smollm2", "smollm2-135m-q8_0.gguf", "Q8_0"),
    "standin": Model("GLM stand-in", "glm_standin"),  # no GGUF file can hold its rotary frequencies
    "slice": Model("2-bit GLM slice", None, "glm-slice/slice.gguf"),
}


def python(*words):
    return [sys.executable, *map(str, words)]


def make(model, path, builds):
    """The file gets its name only once it is whole."""
    partial = path.with_name(f"partial-{path.name}")
    if not model.preset:
        lines = [python("-m", "tests.rehearsal", partial := path.parent.with_name("partial-slice"))]
        path = path.parent
    else:
        lines = conversion(model, partial, builds)
    try:
        for line in lines:
            subprocess.run(line, check=True, stdout=sys.stderr)
    except subprocess.CalledProcessError as error:
        raise UserError(f"{path} could not be made. The error of its tool is above.") from error
    finally:
        path.with_name(f"wide-{partial.name}").unlink(missing_ok=True)
    partial.rename(path)


def conversion(model, path, builds):
    """Returns the commands that make a GGUF file with llama.cpp's own tools."""
    folders = [build.folder for build in builds if not build.is_ik]
    places = (place / CONVERTER for folder in folders for place in (folder, *folder.parents))
    converter = next(filter(Path.exists, places), None)
    quantizer = next(filter(None, (find(folder, "llama-quantize") for folder in folders)), None)
    if not (converter and quantizer):
        raise UserError(f"--make needs a build of llama.cpp that has llama-quantize, with {CONVERTER} above it.")
    preset, wide = presets()[model.preset], path.with_name(f"wide-{path.name}")
    source = snapshot_download(preset.source, revision=preset.revision, allow_patterns=SOURCES)
    return [python(converter, source, "--outtype", "bf16", "--outfile", wide), [quantizer, wide, path, model.kind]]
