# SmolLM2-135M-Instruct in GLM's architecture, built on first use.
name: glm_standin
preset:
  label: GLM stand-in
  source: standin
  model_type: glm_moe_dsa
  shape: [576, 30, 49152]
  quant: q8_0
  drafter: shipped
  k: 2
