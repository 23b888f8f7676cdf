"""Whether transformers can run a model, and with drafts, from its config alone, before any weights are fetched."""

import re
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from target.base.errors import UserError
from target.checkpoint.config import Config

INSTALL, OLDEST = "pip install -U 'spec[adapter]'", (5, 27)
DEQUANTIZED = "fp8", "mxfp4"  # transformers can expand these on loading, with no other package
GENERATORS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM"  # transformers' tables, in order of preference
DECODER = "Use a decoder-only language model."
# transformers' `layer_types` that keep nothing but a key and a value for each token
PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}


class Kind(NamedTuple):
    """transformers' class for a model, and its reading of the config."""

    model_class: Any
    config: Any


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def release_of(version: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", str(version))[:2]))


def import_transformers(config: Config) -> ModuleType:
    needs = f"this {config.get('model_type', str)!r} model runs only through transformers"
    try:
        transformers = import_module("transformers")
    except ImportError as error:
        state = "is not installed" if error.name == "transformers" else f"fails to import ({first_line(error)})"
        raise config.error(f"{needs}, which {state}. Install it: {INSTALL}.") from error
    if release_of(transformers.__version__) < OLDEST:
        raise config.error(
            f"{needs} {OLDEST[0]}.{OLDEST[1]} or later, and {transformers.__version__} is installed. Run: {INSTALL}."
        )
    return transformers


def unknown_type(config: Config, version: str) -> UserError:
    unknown = f"neither the engine nor transformers {version} knows the 'model_type' {config.get('model_type', str)!r}"
    if "auto_map" in config:
        return config.error(
            f"{unknown}. It needs the checkpoint's own code, which is never run. "
            "Use an upload that was converted for transformers, or a later transformers that has this family."
        )
    if release_of(saved := config.values.get("transformers_version")) > release_of(version):
        return config.error(f"{unknown}. It was saved by transformers {saved!s:.20}, so upgrade that: {INSTALL}.")
    return config.error(f"{unknown}. Check its spelling, or try a later transformers: {INSTALL}.")


def kind_of(config: Config) -> Kind:
    """Finds the class that writes text with this model, or says why there is none."""
    name, transformers = config.get("model_type", str), import_transformers(config)
    if name not in transformers.CONFIG_MAPPING:
        raise unknown_type(config, transformers.__version__)
    config_class = transformers.CONFIG_MAPPING[name]

    def listed(table: str) -> Any:
        return getattr(transformers, f"MODEL_FOR_{table}_MAPPING").get(config_class, None)

    model_class = next(filter(None, map(listed, GENERATORS)), None)
    if config.values.get("is_encoder_decoder", getattr(config_class, "is_encoder_decoder", False)):
        raise config.error(f"{name!r} is an encoder-decoder model, and the engine runs no encoder. {DECODER}")
    if listed("MASKED_LM") and not (model_class and (config.values.get("is_decoder") or config.values.get("causal"))):
        raise config.error(f"{name!r} is an encoder-only model, which reads a text but cannot continue it. {DECODER}")
    if not model_class:
        raise config.error(f"transformers has no class that generates text with a {name!r} model. {DECODER}")
    try:
        return Kind(model_class, config_class.from_json_file(config.path))
    except Exception as error:  # transformers raises every type
        raise failure(config, "read the config of", error) from error


def failure(config: Config, action: str, error: Exception) -> UserError:
    """Returns the error for something that transformers has raised."""
    reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
    return config.error(
        f"transformers cannot {action} this {config.get('model_type', str)!r} model: {reason}.{own_code_note(config)}"
    )


def own_code_note(config: Config) -> str:
    return " It may need the checkpoint's own code, which is never run." if "auto_map" in config else ""


def check_adaptable(config: Config) -> None:
    kind_of(config)
    quantization = config.section("quantization_config")
    if (method := quantization.get("quant_method", str, "")) and method not in DEQUANTIZED:
        try:  # left to itself, transformers would skip a method that it lacks, and load the packed values as they are
            quantizer = import_module("transformers.quantizers").AutoHfQuantizer.from_config(dict(quantization.values))
            quantizer.validate_environment(device_map=None, weights_only=True)
        except Exception as error:  # transformers raises every type
            reason = first_line(error).partition(" - supported types")[0]
            raise config.error(
                f"'quant_method' is {method!r}, which only transformers could read, and here it cannot: {reason}\n"
                "Install what it asks for, or use the model's BF16, FP8 or GGUF files."
            ) from error


def rewind_obstacle(config: Config) -> str | None:
    """Names the layers that keep more than keys and values, if the config shows any."""
    model_class, parsed = kind_of(config)
    text = parsed.get_text_config(decoder=True)
    types = set(getattr(text, "layer_types", None) or ()) - PLAIN_LAYERS
    if types & {"linear_attention", "hybrid", "hybrid_sliding"} or not model_class._supports_default_dynamic_cache():
        words = " ".join([text.model_type, *vars(text)])  # one layer type covers all three, so its keys must tell
        layers = "linear-attention" if "linear_" in words else "Mamba" if "mamba" in words else "recurrent"
    elif "conv" in types:
        layers = "convolution"
    elif types:
        layers = min(types).replace("_", "-")
    else:
        return None
    return f"its {layers} layers keep a state inside transformers, which the engine cannot rewind"


def check_rewinds(obstacle: str | None) -> None:
    """Refuses a target with this `rewind_obstacle`, for a run that needs drafts."""
    if obstacle:
        raise UserError(
            f"This target cannot verify drafts, as {obstacle}. "
            "Use drafter=none with task=generate, chat or serve, or choose another target."
        )
