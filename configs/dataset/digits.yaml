# @package _global_
data: {dataset: digits, image_size: 8}
augment:
  crop: pad
  padding: 1
  flip: false
  brightness: 0.25
  autoaugment: none
  cutout: 2
  mean: [0.3, 0.3, 0.3]
  std: [0.38, 0.38, 0.38]
model: {stem: small}
