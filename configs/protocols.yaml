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
    when: {method: &der [der, der_kd, tagfex, tagfex_p, joint], dataset: [imagenet100, imagenet1k], split: &half [50-10, 50-5, 50-2, 500-100, 500-50, 500-20]}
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

  # MEMO, EWC and PODNet, from PyCIL. PODNet's paper starts with half the classes, and keeps 20 images of each.
  pycil_cifar:
    when: {method: [memo, ewc, podnet], dataset: [cifar100]}
    set: {model: {backbone: resnet32}}
  ewc:
    when: {method: [ewc]}
    set: {train: {later: {epochs: 180, milestones: [70, 120, 150]}}}
  podnet:
    when: {method: [podnet]}
    set:
      memory: {total: null, per_class: 20}
      train:
        first: &podnet {epochs: 160, decay: cosine, milestones: [], weight_decay: 5.0e-4}
        later: *podnet
  podnet_split:
    when: {method: [podnet], dataset: [cifar100, imagenet100], split: [published]}
    set: {scenario: {base: 50}}
  podnet_imagenet1k_split:
    when: {method: [podnet], dataset: [imagenet1k], split: [published]}
    set: {scenario: {base: 500}}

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

  # The methods on a pretrained ViT, whose official code leaves pixels in [0, 1].
  pretrained:
    when: {method: [simplecil, ncm, ridge, ranpac, ranpac_adapter, aper, ease, l2p, coda_prompt, der_adapter]}
    set:
      model: {backbone: timm/vit_base_patch16_224.augreg_in21k}
      data: {image_size: 224}
      augment: {crop: resized, interpolation: bicubic, mean: [0, 0, 0], std: [1, 1, 1]}
  # Papers' tables have twenty tasks of CIFAR-100 and CUB-200, and ten of ImageNet-R and -A.
  twenty_tasks_of_cifar:
    when: {method: &twenty [simplecil, aper, ease, l2p, coda_prompt, der_adapter], dataset: [cifar100], split: [published]}
    set: {scenario: {increment: 5}}
  twenty_tasks_of_cub200:
    when: {method: *twenty, dataset: [cub200], split: [published]}
    set: {scenario: {base: null, increment: 10}}
  ten_tasks:
    when: {dataset: &shifted [imagenet_r, imagenet_a], split: [published]}
    set: {scenario: {increment: 20}}

  # SimpleCIL and RanPAC, from their official code.
  frozen:
    when: {method: [simplecil, ncm, ridge, ranpac, ranpac_adapter]}
    set: {method: {normalize: false}}
  ranpac_cifar:
    when: {method: &ranpac [ncm, ridge, ranpac, ranpac_adapter], dataset: [cifar100]}
    set: {augment: {eval_crop: 1}}
  ranpac_backbone:
    when: {method: *ranpac, dataset: [cub200, imagenet_r, imagenet_a]}
    set: {model: {backbone: timm/vit_base_patch16_224.augreg_in21k_ft_in1k}}
  ranpac_cub200_split:
    when: {method: *ranpac, dataset: [cub200], split: [published]}
    set: {scenario: {base: null, increment: 20}}
  ridge:
    when: {method: [ridge, ranpac, ranpac_adapter]}
    set: {method: {balanced: false, lam_search: holdout}}
  ranpac:
    when: {method: [ranpac, ranpac_adapter]}
    set: {method: {columns: 10000}}

  # Adapters, from the official code of RanPAC, APER and EASE. DER's adapters take the schedule that they share.
  adapters:
    when: {method: [ranpac_adapter, aper, ease, der_adapter]}
    set:
      augment: {min_area: 0.05, brightness: 0}
      train:
        batch_size: 48
        first: &adapters {epochs: 20, lr: 0.01, weight_decay: 5.0e-4, decay: cosine, milestones: []}
        later: *adapters
  aper_imagenet_r:
    when: {method: [aper], dataset: [imagenet_r]}
    set: {train: {batch_size: 24, first: &faster {lr: 0.05, weight_decay: 5.0e-3}}}
  ease_cifar:
    when: {method: [ease], dataset: [cifar100]}
    set: {train: {first: {lr: 0.025}, later: {lr: 0.025}}}
  ease_cub200:
    when: {method: [ease], dataset: [cub200]}
    set: {method: {alpha: 0.05}, train: {batch_size: 32, first: {lr: 0.008}, later: {lr: 0.008}}}
  ease_imagenet_r:
    when: {method: [ease], dataset: [imagenet_r]}
    set: {train: {batch_size: 16, first: *faster, later: *faster}}
  ease_imagenet_a:
    when: {method: [ease], dataset: [imagenet_a]}
    set: {train: {batch_size: 32, first: *faster, later: *faster}}
  # The exemplars of LAMDA-PILOT's DER. CPNS's first stage keeps its share of the host's epochs.
  der_adapter_memory:
    when: {method: [der_adapter], dataset: [cub200, imagenet_r, imagenet_a]}
    set: {memory: {total: null, per_class: 20}}
  der_adapter_cpns:
    when: {method: [der_adapter], plugin: [cpns]}
    set: {plugin: {intra_epochs: 12}}

  # Prompts, from LAMDA-PILOT, which has settings for CIFAR-100 and ImageNet-R. CUB-200 takes the first's,
  # and ImageNet-A the second's.
  l2p:
    when: {method: [l2p]}
    set:
      augment: {min_area: 0.05, brightness: 0}
      train:
        batch_size: 16
        first: &l2p {epochs: 5, lr: 1.875e-3, weight_decay: 0, optimizer: adam, decay: constant, milestones: []}
        later: *l2p
  l2p_shifted:
    when: {method: [l2p], dataset: *shifted}
    set: {train: {batch_size: 32, first: {epochs: 10}, later: {epochs: 10}}}
  coda_prompt:
    when: {method: [coda_prompt]}
    set:
      augment: {interpolation: bilinear, brightness: 0}
      train:
        min_tail: 128  # the authors drop an epoch's short batch
        first: &coda {epochs: 20, lr: 1.0e-3, weight_decay: 0, optimizer: adam, decay: quarter_cosine, milestones: []}
        later: *coda
  coda_prompt_cifar:
    when: {method: [coda_prompt], dataset: [cifar100]}
    set: {augment: {eval_crop: 1}}
  coda_prompt_shifted:
    when: {method: [coda_prompt], dataset: *shifted}
    set: {train: {first: {epochs: 50}, later: {epochs: 50}}}
  # The tasks share out a hundred components.
  coda_prompt_twenty_of_100:
    when: {method: [coda_prompt], dataset: [cifar100], split: [published, 5-5]}
    set: {method: {components: 5}}
  coda_prompt_twenty_of_cub200:
    when: {method: [coda_prompt], dataset: [cub200], split: [published, 10-10]}
    set: {method: {components: 5}}
  coda_prompt_twenty_of_shifted:
    when: {method: [coda_prompt], dataset: *shifted, split: [10-10]}
    set: {method: {components: 5}}
  coda_prompt_forty_tasks:
    when: {method: [coda_prompt], dataset: *shifted, split: [5-5]}
    set: {method: {components: 2}}
  coda_prompt_six_tasks:
    when: {method: [coda_prompt], split: [50-10, 100-20]}
    set: {method: {components: 16}}

# Our shorter presets shorten the stages of CPNS too.
brief:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 3, projector: {epochs: 1}}}}
  podnet: {when: {method: [podnet]}, set: {method: {balanced_epochs: 2}}}
mini:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 6, projector: {epochs: 1}}}}
  podnet: {when: {method: [podnet]}, set: {method: {balanced_epochs: 2}}}
small:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 4, projector: {epochs: 1}, joint_epochs: 12}}}
  podnet: {when: {method: [podnet]}, set: {method: {balanced_epochs: 2}}}
# Here CPNS shares out the host's epochs, in the paper's proportion, so that the arithmetic stays the same.
quick:
  cpns: {when: {plugin: [cpns]}, set: {plugin: {intra_epochs: 25, projector: {epochs: 1}, joint_epochs: 40}}}
  podnet: {when: {method: [podnet]}, set: {method: {balanced_epochs: 9}}}
# Each method's published optimiser on CIFAR-100, for five epochs in batches of 16.
vit:
  adapters:
    when: {method: [ranpac_adapter, aper, ease, der_adapter]}
    set: {train: {first: &five {<<: *adapters, epochs: 5}, later: *five}}
  ease: {when: {method: [ease]}, set: {train: {first: {lr: 0.025}, later: {lr: 0.025}}}}
  l2p: {when: {method: [l2p]}, set: {train: {first: *l2p, later: *l2p}}}
  coda_prompt:
    when: {method: [coda_prompt]}
    set: {train: {first: &five_of_coda {<<: *coda, epochs: 5}, later: *five_of_coda}}
  finetune:
    when: {method: [finetune, joint]}
    set: {train: {first: &gentle {<<: *five, lr: 1.0e-3}, later: *gentle}}
  cpns: {when: {plugin: [cpns]}, set: {plugin: {lam: 0.5, intra_epochs: 3, projector: {epochs: 1}}}}
# The methods that train inside a ViT keep their published schedules on a user's photos.
photos:
  adapters:
    when: {method: [ranpac_adapter, aper, ease, der_adapter]}
    set: {train: {batch_size: 48, first: *adapters, later: *adapters}}
  l2p: {when: {method: [l2p]}, set: {train: {batch_size: 16, first: *l2p, later: *l2p}}}
  coda_prompt: {when: {method: [coda_prompt]}, set: {train: {first: *coda, later: *coda}}}
