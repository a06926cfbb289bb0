# @package _global_
# A user's own photos, a few to a few thousand a class: a solved head on a frozen backbone.
defaults:
  - override /dataset: folder
  - override /method: ranpac
  - override /protocol: photos
scenario: {order: native, increment: 100000}  # one task
augment: {whole_picture: true}
model: {backbone: timm/vit_small_patch14_dinov2.lvd142m}
eval: {batch_size: 32}
runtime: {precision: fp32}  # as `predict` and an export compute, on any machine
