# @package _global_
# The field's benchmark in a fortieth of DER's arithmetic: DER-KD on ResNet-9, with Muon, the prior and the bank.
defaults:
  - override /method: der_kd
  - override /protocol: quick
model: {backbone: resnet9, init: pytorch}
augment: {strong: true, cutout: 8, fill: 121}
bank: {views: 4, renew_every: 1000}  # never renewed
eval: {batch_size: 250}
train:
  batch_size: 256
  min_tail: 64
  rebalance: prior
  prior_weight: 1.25
  first: &schedule {optimizer: muon, epochs: 65, lr: 0.06, decay: cosine_by_step, milestones: [], weight_decay: 4e-4}
  later: *schedule
