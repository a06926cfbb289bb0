# @package _global_
# Thirty classes on ResNet-32: for comparing speed. Its accuracy varies too much to compare methods.
defaults:
  - override /protocol: mini
scenario: {max_tasks: 3}
memory: {total: 600}
model: {backbone: resnet32}
train:
  first: {epochs: 10, milestones: [6, 8]}
  later: {epochs: 10, milestones: [6, 8]}
