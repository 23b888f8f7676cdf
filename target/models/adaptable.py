"""Whether transformers can run a model, from its config alone, before any weights are fetched or loaded."""

from importlib import import_module
from types import ModuleType

from target.checkpoint.config import Config

DEQUANTIZED = "fp8", "mxfp4"  # transformers can expand these on loading, with no other package


def import_transformers(config: Config) -> ModuleType:
    kind = config.get("model_type", str)
    try:
        return import_module("transformers")
    except ImportError as error:
        raise config.error(
            f"'model_type' is {kind!r}, which runs only through transformers. Install it: pip install 'spec[adapter]'."
        ) from error


def check_adaptable(config: Config) -> None:
    kind = config.get("model_type", str)
    import_transformers(config)
    known = import_module("transformers.models.auto.modeling_auto")
    if kind not in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind in known.CONFIG_MAPPING_NAMES:
        raise config.error(
            f"{kind!r} is not supported: the engine lacks this family, and transformers has no text-only causal model "
            "for it. Use a model that docs/checkpoints.md lists."
        )
    if kind not in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise config.error(
            f"transformers cannot load this {kind!r} as a causal model, and a checkpoint's own code is never run. "
            "Use a model that the installed transformers knows."
        )
    quantization = config.section("quantization_config")
    if (method := quantization.get("quant_method", str, "")) and method not in DEQUANTIZED:
        try:  # left to itself, transformers would skip a method that it lacks, and load the packed values as they are
            quantizer = import_module("transformers.quantizers").AutoHfQuantizer.from_config(dict(quantization.values))
            quantizer.validate_environment(device_map=None, weights_only=True)
        except Exception as error:  # transformers raises every type
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].partition(" - supported types")[0]
            raise config.error(
                f"'quant_method' is {method!r}, which only transformers could read, and here it cannot: {reason}\n"
                "Install what it asks for, or use the model's BF16, FP8 or GGUF files."
            ) from error
