# @package _global_
data: {dataset: cifar100, image_size: 32}
augment:
  crop: pad
  padding: 4
  flip: true
  brightness: 0.24705882352941178  # 63/255
  autoaugment: cifar10
  cutout: 16
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
model: {stem: small}
