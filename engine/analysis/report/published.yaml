# Published figures, in percent. A key holds the arguments of `cpns train +exp=` that give the figure's recipe.
# Not published: what `cpns train --plan` counts for our preset of the recipe. A test keeps these true.
pflop:
  cifar100_der split=10-10: 98.74
  cifar100_der_cpns split=10-10: 140.0
  cifar100_foster split=10-10: 11.96
  cifar100_foster_cpns split=10-10: 14.49
  cifar100_tagfex split=10-10: 301.3
  cifar100_tagfex_cpns split=10-10: 425.0
  cifar100_simplecil: 2.108
  cifar100_ncm: 2.108
  cifar100_ridge: 2.108
  cifar100_ranpac: 2.108
sources:
  # The CPNS paper's Last of 64.35 is that of the pruned model.
  - credit: the erratum of DyTox (Douillard et al., CVPR 2022), for DER without pruning
    fields: [last, avg]
    figures:
      cifar100_der split=10-10: [65.22, 75.36]

  - credit: >-
      the CPNS paper (arXiv 2603.09145v1). FOSTER's own README gives an Avg of 73.10 for 10-10, and 71.08 for 50-10
    fields: [last, avg]
    figures:
      cifar100_foster split=10-10: [62.20, 74.49]
      cifar100_foster split=50-10: [59.80, 67.54]

  - credit: >-
      Zhang, Chu and Li, Causally Sufficient and Necessary Feature Expansion for Class-Incremental Learning
      (arXiv 2603.09145v1), Tables 1, 2 and 7
    fields: [last, avg]
    figures:
      cifar100_der split=50-10: [65.27, 72.60]
      imagenet100_der split=10-10: [66.71, 77.18]
      imagenet100_der split=50-10: [71.08, 77.71]
      imagenet1k_der split=100-100: [58.83, 66.87]
      cub200_der split=100-20: [52.88, 53.07]

      cifar100_der_cpns split=10-10: [66.21, 76.93]
      cifar100_der_cpns split=50-10: [67.31, 74.24]
      imagenet100_der_cpns split=10-10: [68.12, 78.16]
      imagenet100_der_cpns split=50-10: [72.54, 79.26]
      imagenet1k_der_cpns split=100-100: [60.25, 67.74]
      cub200_der_cpns split=100-20: [55.52, 55.20]

      cifar100_der_cpns split=10-10 plugin.distance=mse: [65.12, 76.05]
      cifar100_der_cpns split=50-10 plugin.distance=mse: [65.88, 73.15]
      cifar100_der_cpns split=10-10 plugin.distance=cross_entropy: [65.45, 76.28]
      cifar100_der_cpns split=50-10 plugin.distance=cross_entropy: [66.10, 73.45]
      cifar100_der_cpns split=10-10 plugin.distance=wasserstein: [65.80, 76.55]
      cifar100_der_cpns split=50-10 plugin.distance=wasserstein: [66.52, 73.80]

      imagenet100_foster split=10-10: [65.68, 76.74]
      imagenet100_foster split=50-10: [71.60, 77.37]
      imagenet1k_foster split=100-100: [59.03, 67.18]

      cifar100_foster_cpns split=10-10: [64.25, 75.48]
      cifar100_foster_cpns split=50-10: [61.28, 68.77]
      imagenet100_foster_cpns split=10-10: [66.98, 77.82]
      imagenet100_foster_cpns split=50-10: [72.77, 78.54]
      imagenet1k_foster_cpns split=100-100: [60.12, 67.77]

      cifar100_tagfex_p split=10-10: [67.34, 78.02]
      cifar100_tagfex_p split=50-10: [69.26, 74.24]
      imagenet100_tagfex_p split=10-10: [69.21, 78.56]
      imagenet100_tagfex_p split=50-10: [74.13, 79.85]
      imagenet1k_tagfex_p split=100-100: [60.14, 67.65]

      cifar100_tagfex_p_cpns split=10-10: [68.36, 79.04]
      cifar100_tagfex_p_cpns split=50-10: [70.18, 74.97]
      imagenet100_tagfex_p_cpns split=10-10: [70.35, 78.44]
      imagenet100_tagfex_p_cpns split=50-10: [75.12, 80.68]
      imagenet1k_tagfex_p_cpns split=100-100: [61.02, 68.45]

      cifar100_tagfex split=10-10: [68.23, 78.45]
      cifar100_tagfex split=50-10: [70.33, 75.87]
      imagenet100_tagfex split=10-10: [70.84, 79.27]
      imagenet100_tagfex split=50-10: [75.54, 80.64]
      imagenet1k_tagfex split=100-100: [61.45, 68.32]
      cub200_tagfex split=100-20: [54.37, 56.56]

      cifar100_tagfex_cpns split=10-10: [69.54, 79.16]
      cifar100_tagfex_cpns split=50-10: [71.41, 76.89]
      imagenet100_tagfex_cpns split=10-10: [72.36, 79.96]
      imagenet100_tagfex_cpns split=50-10: [77.19, 81.33]
      imagenet1k_tagfex_cpns split=100-100: [62.44, 69.03]
      cub200_tagfex_cpns split=100-20: [56.87, 58.21]

  - credit: >-
      the appendix of CafeBoost (Qiu et al., CVPR 2023), whose undefined "forgetting rate" we read as base
      forgetting
    fields: [avg, base_forgetting]
    figures:
      imagenet1k_lwf_replay split=500-20: [36.87, 49.84]
      imagenet1k_bic split=500-20: [53.47, 33.17]
      imagenet1k_icarl split=500-20: [43.14, 38.80]
      imagenet1k_lucir split=500-20: [56.56, 30.30]
      imagenet1k_lucir_geodl split=500-20: [62.20, 15.11]
      imagenet1k_icarl_cafeboost split=500-20: [41.30, 33.59]
      imagenet1k_lucir_cafeboost split=500-20: [61.95, 14.00]

  - credit: the log of SimpleCIL (Zhou et al., arXiv 2303.07338) in its repository, zhoudw-zdw/RevisitingCIL
    fields: [last, avg]
    figures:
      cifar100_simplecil: [81.28, 87.57]

  - credit: the table of RanPAC (McDonnell et al., NeurIPS 2023) in its repository, RanPAC/RanPAC, without adapters
    fields: [last]
    figures:
      cifar100_ncm: [83.4]
      cifar100_ridge: [87.0]
      cifar100_ranpac: [89.0]

  # The figures of these papers for CUB-200 are left out: their copy of it is not in the official split.
  - credit: the logs of SimpleCIL and APER (Zhou et al., arXiv 2303.07338) in zhoudw-zdw/RevisitingCIL
    fields: [last, avg]
    figures:
      imagenet_r_simplecil: [54.55, 61.26]
      imagenet_a_simplecil: [48.91, 59.77]
      cifar100_aper: [85.15, 90.65]
      imagenet_r_aper: [67.95, 75.82]
      imagenet_a_aper: [49.37, 60.47]

  - credit: the results of EASE (Zhou et al., CVPR 2024), whose repository is sun-hailong/CVPR24-Ease
    fields: [last, avg]
    figures:
      cifar100_ease: [85.80, 91.51]
      imagenet_r_ease: [76.17, 81.74]
      imagenet_a_ease: [55.04, 65.34]

  - credit: the table of MOS (Sun et al., AAAI 2025), for the code of LAMDA-CL/LAMDA-PILOT
    fields: [last, avg]
    figures:
      cifar100_l2p: [79.93, 85.94]
      imagenet_r_l2p: [69.77, 75.46]
      imagenet_a_l2p: [41.71, 49.39]
      cifar100_coda_prompt: [81.96, 89.11]
      imagenet_r_coda_prompt: [72.27, 77.97]
      imagenet_a_coda_prompt: [42.73, 53.54]

  - credit: the table of RanPAC (McDonnell et al., NeurIPS 2023) in its repository, RanPAC/RanPAC
    fields: [last]
    figures:
      cifar100_ranpac_adapter: [92.2]
