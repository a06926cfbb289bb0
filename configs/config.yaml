# Later entries win, then the preset of `+exp=`, then the command line. `--info defaults` lists a command's.
defaults:
  - schema  # schema.py
  - dataset: cifar100  # a class in pipelines/datasets/
  - split: 10-10
  - method: der  # a class in engine/methods/
  - plugin: none  # a class in engine/plugins/
  - runtime: fast
  - protocol: none
  - optional changes: ${protocol}  # protocols.yaml
  - _self_

hydra:
  job: {name: train}
