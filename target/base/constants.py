"""What the settings share with the models and the kernels. It lies here so that checking them needs no torch."""

QUANTS = ["q8_0", "q4_0"]  # what floats can be packed to on loading
CACHE_BYTES = {"auto": 2, "f32": 4, "f16": 2, "bf16": 2}  # bytes of a KV cache value, by cache.dtype
LATENT_EPS = 1e-5  # as vLLM, SGLang and llama.cpp; transformers uses 1e-6
MOST_LAYERS = 1 << 10
