# @package _global_
# TagFex with CPNS on scikit-learn's digits, which needs no download.
defaults:
  - override /dataset: digits
  - override /method: tagfex
  - override /plugin: cpns
  - override /protocol: brief
scenario: {increment: 2}
memory: {total: 500}
model: {backbone: convnet, widths: [16, 32, 64], strides: [1, 2, 1]}
train:
  batch_size: 32
  first: {epochs: 20, lr: 0.05, decay: cosine_by_step, milestones: []}
  later: {epochs: 20, lr: 0.05, decay: cosine_by_step, milestones: []}
