defaults: [qwen3_5_35b_a3b, _self_]
name: qwen3_6_35b_a3b
preset:
  label: Qwen3.6-35B-A3B
  source: Qwen/Qwen3.6-35B-A3B
  revision: 995ad96eacd98c81ed38be0c5b274b04031597b0
  drafter: incoai/Qwen3.6-35B-A3B-DFlash2
  drafter_revision: 51ef7b6923ad6c14cb1bb41c37a9041446496ab6
  other_names: 'Qwen.?3[._ p-]?[0-57-9](?![0-9b])|B.Base'
