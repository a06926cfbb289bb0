# @package _global_
# `cifar100_small` on a fifth of the images for five times the epochs, so that its network fits them as the papers' do.
# It is scored on the other four fifths, and never reads a test image.
defaults:
  - cifar100_small
  - _self_
data: {validation: 0.8}
memory: {total: 400}
train: {epoch_scale: 5, min_tail: 64}
