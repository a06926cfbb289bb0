# @package _global_
# All of CIFAR-100 on a five-layer network: for comparing methods and settings on a CPU.
# PyTorch's initialisation and padding near the mean colour let so small a network fit better in so few epochs.
defaults:
  - override /protocol: small
model: {backbone: convnet, init: pytorch}
augment: {fill: 121, brightness: 0, strong: false}
train:
  min_tail: 32  # the first task's 5,000 images leave a batch of 8, which costs this network over 3 points
  first: {epochs: 20, decay: cosine_by_step, milestones: [], weight_decay: 5e-4}
  later: {epochs: 16, decay: cosine_by_step, milestones: [], weight_decay: 5e-4}
