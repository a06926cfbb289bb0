# @package _global_
# A short schedule for DER on CIFAR-100 10-10. It is below the published DER: see docs/accuracy.md.
bank: {views: 4, renew_every: 10}
train:
  rebalance: prior
  min_tail: 32
  first: {epochs: 80, decay: cosine_by_step, milestones: [], weight_decay: 1e-3}
  later: {epochs: 60, decay: cosine_by_step, milestones: [], weight_decay: 1e-3}
