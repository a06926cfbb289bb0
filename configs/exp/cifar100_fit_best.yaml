# @package _global_
# Our recipe on `cifar100_fit`'s network, images and exemplars. docs/accuracy.md gives what each choice is worth.
defaults:
  - cifar100_fit
  - _self_
augment: {strong: true, cutout: 8}
bank: {views: 8, renew_every: 10}
train:
  rebalance: prior
  first: {optimizer: muon}
  later: {optimizer: muon}
