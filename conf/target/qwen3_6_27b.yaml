defaults: [qwen3_5_27b, _self_]
name: qwen3_6_27b
preset:
  label: Qwen3.6-27B
  source: Qwen/Qwen3.6-27B
  revision: 6a9e13bd6fc8f0983b9b99948120bc37f49c13e9
  drafter: z-lab/Qwen3.6-27B-DFlash
  drafter_revision: '0919688658996800f86b895034249700e9481106'
  other_names: 'Qwen.?3[._ p-]?[0-57-9](?![0-9b])|B.Base'
