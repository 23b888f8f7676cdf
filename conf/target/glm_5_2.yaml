name: glm_5_2
preset:
  label: GLM-5.2
  source: zai-org/GLM-5.2
  gigabytes: 1507
  model_type: glm_moe_dsa
  shape: [6144, 78, 154880]
  drafter: RedHatAI/GLM-5.2-speculator.dspark
