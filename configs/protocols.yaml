# Values that depend on several choices at once. A preset picks a protocol, and takes the `set` of each of its
# changes whose `when` it matches, later ones over earlier ones.

# What the papers change from DER's settings: the presets <dataset>_<method>[_<plugin>].
published:
  imagenet1k_split:
    when: {dataset: [imagenet1k], split: [published]}
    set: {scenario: {increment: 100}}
  cub200_split:
    when: {dataset: [cub200], split: [published]}
    set: {scenario: {base: 100, increment: 20}}

  # The code of DER and TagFex drops the stem's stride at 224 pixels when the base task is the larger.
  # The bound has their network.
  fine_stem:
    when: {method: &der [der, tagfex, tagfex_p, joint], dataset: [imagenet100, imagenet1k], split: &half [50-10, 50-5, 50-2, 500-100, 500-50, 500-20]}
    set: {model: {stem: fine}}
  cub200_stem:
    when: {method: *der, dataset: [cub200]}
    set: {model: {stem: fine}}
  # Our addition: the official TagFex is reported to reach a non-finite loss on CUB's second task.
  clipping:
    when: {method: [tagfex, tagfex_p], dataset: [cub200]}
    set: {train: {clip_norm: 5.0}}
  prune_rate:
    when: {method: [tagfex_p], dataset: &large [imagenet100, imagenet1k, cub200]}
    set: {method: {prune_rate: 0.78}}

  # The plug-in's own defaults are those that did best on validation images.
  cpns:
    when: {plugin: [cpns]}
    set: {plugin: {lam: 0.5, intra_replay: false}}

  # FOSTER, from its official code.
  foster:
    when: {method: [foster]}
    set:
      augment: {strong: true}
      method: {compression_epochs: 130}
      train:
        first: {decay: cosine, milestones: []}
        later: {decay: cosine, milestones: [], weight_decay: 5.0e-4}
  foster_cifar:
    when: {method: [foster], dataset: [cifar100]}
    set: {model: {backbone: resnet32}, method: {alignment_betas: [0.94]}}
  foster_cifar_betas:
    when: {method: [foster], dataset: [cifar100], split: [published, 10-10]}
    set: {method: {alignment_betas: [0.98, 0.975, 0.97, 0.965, 0.96, 0.955, 0.95, 0.945, 0.94]}}
  foster_imagenet:
    when: {method: [foster], dataset: [imagenet100, imagenet1k]}
    set: {method: {alignment_betas: [0.97]}}
  foster_batch:
    when: {method: [foster], dataset: [imagenet100]}
    set: {train: {batch_size: 256}}
  foster_memory:
    when: {method: [foster], split: *half}
    set: {memory: {total: null, per_class: 20}}

  # The single-backbone methods, from CafeBoost's appendix. They start with half the classes.
  single:
    when: {method: &single [finetune, lwf, lwf_replay, icarl, bic, lucir]}
    set:
      augment: {brightness: 0}
      memory: {total: null, per_class: 20}
      train:
        first: &ninety {epochs: 90, milestones: [30, 60], weight_decay: 1.0e-4}
        later: *ninety
  single_split:
    when: {method: *single, dataset: [cifar100, imagenet100], split: [published]}
    set: {scenario: {base: 50}}
  single_imagenet1k_split:
    when: {method: *single, dataset: [imagenet1k], split: [published]}
    set: {scenario: {base: 500}}
  single_cifar:
    when: {method: *single, dataset: [cifar100]}
    set:
      augment: {mean: [0.5071, 0.4866, 0.4409], std: [0.2009, 0.1984, 0.2023]}
      train:
        first: &longer {epochs: 160, milestones: [80, 120], weight_decay: 5.0e-4}
        later: *longer
  lucir:
    when: {method: [lucir], dataset: *large}
    set: {method: {less_forget_weight: 10}}
  cwd:
    when: {plugin: [cwd], dataset: *large}
    set: {plugin: {weight: 0.75}, train: {first: {lr: 0.2}}}
  cscct_cifar:
    when: {plugin: [cscct], dataset: [cifar100]}
    set: {train: {first: {lr: 0.4}, later: {lr: 0.4}}}
  cscct:
    when: {plugin: [cscct], dataset: *large}
    set: {train: {first: {lr: 0.02}, later: {lr: 0.02}}}

  # SimpleCIL, and RanPAC without its adapters, from their official code. Both leave pixels in [0, 1].
  frozen:
    when: {method: [simplecil, ncm, ridge, ranpac]}
    set:
      model: {backbone: timm/vit_base_patch16_224.augreg_in21k}
      data: {image_size: 224}
      augment: {crop: resized, interpolation: bicubic, mean: [0, 0, 0], std: [1, 1, 1]}
      method: {normalize: false}
  simplecil_cifar_split:
    when: {method: [simplecil], dataset: [cifar100], split: [published]}
    set: {scenario: {increment: 5}}
  simplecil_cub200_split:
    when: {method: [simplecil], dataset: [cub200], split: [published]}
    set: {scenario: {base: null, increment: 10}}
  ranpac_cifar:
    when: {method: &ranpac [ncm, ridge, ranpac], dataset: [cifar100]}
    set: {augment: {eval_crop: 1}}
  ranpac_cub200:
    when: {method: *ranpac, dataset: [cub200]}
    set: {model: {backbone: timm/vit_base_patch16_224.augreg_in21k_ft_in1k}}
  ranpac_cub200_split:
    when: {method: *ranpac, dataset: [cub200], split: [published]}
    set: {scenario: {base: null, increment: 20}}
  ridge:
    when: {method: [ridge, ranpac]}
    set: {method: {balanced: false, lam_search: holdout}}
  ranpac:
    when: {method: [ranpac]}
    set: {method: {columns: 10000}}

# Our shorter presets shorten the stages of CPNS too.
brief:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 3, projector: {epochs: 1}}}}
mini:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 6, projector: {epochs: 1}}}}
small:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 4, projector: {epochs: 1}, joint_epochs: 12}}}
# Here CPNS shares out the host's epochs, in the paper's proportion, so that the arithmetic stays the same.
quick:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 26, projector: {epochs: 1}, joint_epochs: 44}}}
