# Later entries win, then the preset of `+exp=`, then the command line. `--info defaults` lists a command's.
defaults:
  - schema  # schema.py
  - dataset: cifar100  # datasets.py
  - split: 10-10
  - method: der  # methods.py
  - plugin: none  # methods.py
  - runtime: fast
  - protocol: none
  - optional changes: ${protocol}  # protocols.yaml
  - _self_

hydra:
  job: {name: train}
