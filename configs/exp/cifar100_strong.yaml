# @package _global_
# Our recipe on ResNet-18, with all of CIFAR-100 and 2,000 exemplars.
# A task has five times the steps of `cifar100_fit_best`. Muon's rate falls by about √5, since steps in changing
# directions add up as a random walk, and rate × weight decay × steps stays about as it was for the head.
defaults:
  - override /method: der_kd
augment: {strong: true}
bank: {views: 8, renew_every: 10}
eval: {batch_size: 1000}  # the bank is filled in such batches
train:
  batch_size: 256  # Muon's own work is the same for any batch
  min_tail: 64
  rebalance: prior
  prior_weight: 1.25
  first: &schedule {optimizer: muon, epochs: 160, lr: 0.04, decay: cosine_by_step, milestones: [], weight_decay: 2e-4}
  later: *schedule
