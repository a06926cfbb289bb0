defaults:
  - schema
  - _self_
  - dataset: cifar100
  - split: 10-10
  - method: der
  - plugin: none
  - runtime: fast
  - exp: ???
  - optional for_plugin: ${exp}/${plugin}

seed: 1
data:
  loader: auto
  validation: 0
augment:
  fill: 0
  min_area: 0.08
  strong: false
scenario:
  order: shuffled
  order_seed: 1993
memory:
  total: 2000
model:
  backbone: resnet18
  init: published
  pretrained: true
  widths: [32, 64, 64, 128, 128]
  strides: [2, 2, 1, 2, 1]
train:
  batch_size: 128
  rebalance: published
  min_tail: 0
  min_steps: 0
  epoch_scale: 1
  first: {epochs: 200, lr: 0.1, milestones: [60, 120, 170], weight_decay: 5e-4}
  later: {epochs: 170, lr: 0.1, milestones: [80, 120, 150], weight_decay: 2e-4}
eval:
  batch_size: 128
bank:
  views: 0
  renew_every: 20
  max_gb: 8
run:
  log_every: 50
  profile_steps: 0
  save_every: 120
  keep_images: true
  held_out_per_class: 20
