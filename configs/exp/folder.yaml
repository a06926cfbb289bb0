# @package _global_
# A user's own photos, a few dozen to a few thousand a class, on a pretrained backbone.
defaults:
  - override /dataset: folder
  - override /protocol: brief
scenario: {order: native}
augment: {whole_picture: true, min_area: 0.8}
memory: {total: null, per_class: 20}
model: {backbone: timm/resnet18.a1_in1k}
train:
  batch_size: 32
  min_tail: 16
  rebalance: prior
  min_steps: 100
  first: {epochs: 10, optimizer: adam, lr: 1e-3, decay: cosine_by_step, milestones: [], weight_decay: 1e-4}
  later: {epochs: 10, optimizer: adam, lr: 1e-3, decay: cosine_by_step, milestones: [], weight_decay: 1e-4}
eval: {batch_size: 32}
run: {keep_images: true}  # so that `cpns add` needs none of the old photos
