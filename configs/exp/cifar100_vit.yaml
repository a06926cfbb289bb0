# @package _global_
# Twenty classes on a tiny pretrained ViT: for comparing its methods on a CPU.
# Four tasks of five classes with 100 images each, scored on the other 400 training images and never on a test image.
defaults:
  - override /method: ease
  - override /protocol: vit
data: {image_size: 96, validation: 0.8}
scenario: {increment: 5, max_tasks: 4}
memory: {total: null, per_class: 20}
model: {backbone: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k}
augment: {crop: resized, interpolation: bicubic, min_area: 0.5, eval_crop: 1, brightness: 0}
train: {batch_size: 16}
