# What the papers change from config.yaml, which has DER's recipe. A preset <dataset>_<method>[_<plugin>]
# takes the `set` of every entry whose `when` it matches, later entries over earlier ones.

# DER, TagFex and TagFex-P. Their code drops the stem's stride at 224 pixels when the base task is the larger.
- when: {method: [der, tagfex, tagfex_p], dataset: [imagenet100, cub200], split: [50-10, 50-5, 50-2, 100-20]}
  set: {model: {stem: fine}}
- when: {method: [der, tagfex, tagfex_p], split: [500-100, 500-50, 500-20]}
  set: {model: {stem: fine}}
# Our addition: the official TagFex is reported to reach a non-finite loss on CUB's second task.
- when: {method: [tagfex, tagfex_p], dataset: [cub200]}
  set: {train: {clip_norm: 5.0}}
- when: {method: [tagfex_p], dataset: [imagenet100, imagenet1k, cub200]}
  set: {method: {prune_rate: 0.78}}

# CPNS. The plug-in's own defaults are those that did best on validation images.
- when: {plugin: [cpns]}
  set: {plugin: {lam: 0.5, intra_replay: false}}

# FOSTER, from its official code.
- when: {method: [foster]}
  set:
    augment: {strong: true}
    method: {compression_epochs: 130}
    train:
      first: {decay: cosine, milestones: []}
      later: {decay: cosine, milestones: [], weight_decay: 5.0e-4}
- when: {method: [foster], dataset: [cifar100]}
  set: {model: {backbone: resnet32}, method: {alignment_betas: [0.94]}}
- when: {method: [foster], dataset: [cifar100], split: [10-10]}
  set: {method: {alignment_betas: [0.98, 0.975, 0.97, 0.965, 0.96, 0.955, 0.95, 0.945, 0.94]}}
- when: {method: [foster], dataset: [imagenet100, imagenet1k]}
  set: {method: {alignment_betas: [0.97]}}
- when: {method: [foster], dataset: [imagenet100]}
  set: {train: {batch_size: 256}}
- when: {method: [foster], split: [50-10, 50-5, 50-2, 500-100, 500-50, 500-20]}
  set: {memory: {total: null, per_class: 20}}

# The single-backbone methods, from CafeBoost's appendix.
- when: {method: &single [finetune, lwf, lwf_replay, icarl, bic, lucir]}
  set:
    augment: {brightness: 0}
    memory: {total: null, per_class: 20}
    train:
      first: &ninety {epochs: 90, milestones: [30, 60], weight_decay: 1.0e-4}
      later: *ninety
- when: {method: *single, dataset: [cifar100]}
  set:
    augment: {mean: [0.5071, 0.4866, 0.4409], std: [0.2009, 0.1984, 0.2023]}
    train:
      first: &longer {epochs: 160, milestones: [80, 120], weight_decay: 5.0e-4}
      later: *longer
- when: {method: [lucir], dataset: &large [imagenet100, imagenet1k, cub200]}
  set: {method: {less_forget_weight: 10}}
- when: {plugin: [cwd], dataset: *large}
  set: {plugin: {weight: 0.75}, train: {first: {lr: 0.2}}}
- when: {plugin: [cscct], dataset: [cifar100]}
  set: {train: {first: {lr: 0.4}, later: {lr: 0.4}}}
- when: {plugin: [cscct], dataset: *large}
  set: {train: {first: {lr: 0.02}, later: {lr: 0.02}}}
