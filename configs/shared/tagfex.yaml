method:
  aux_weight: 2
  predictive_weight: 2
  contrastive_temperature: 0.2
  transfer_temperature: 2
  interpolation: 0.95
  attention_heads: 8
  projector_ratios: [4, 2]  # hidden and output width over d: 2,048 and 1,024 on ResNet-18
augment: {strong: true}
