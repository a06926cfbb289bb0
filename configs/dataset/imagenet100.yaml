# @package _global_
data: {dataset: imagenet100, image_size: 224}
augment:
  crop: resized
  padding: 0
  flip: true
  brightness: 0.24705882352941178  # 63/255
  autoaugment: imagenet
  cutout: 0
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model: {stem: standard}
