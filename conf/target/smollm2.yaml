name: smollm2
preset:
  label: SmolLM2-135M
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  model_type: llama
  shape: [576, 30, 49152]
  quant: q8_0
  drafter: shipped
  k: 2
