defaults: [qwen3_5_27b, _self_]
name: qwen3_8_27b
preset:
  label: Qwen3.8-27B
  source: Qwen/Qwen3.8-27B
  revision: 1d4bf0f2ff6012fd82039f2fa52739d0dd7c60c0
  drafter: z-lab/Qwen3.8-27B-DFlash2
  drafter_revision: 50307d4c4cde6860d4eee73e2547cd786fe8e8a4
  other_names: 'Qwen.?3[._ p-]?[0-79](?![0-9b])|B.Base'
