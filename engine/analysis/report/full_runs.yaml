# Mean scores of our full-length runs, by preset. `python bench/full_runs.py` writes this file.
cifar100_quick:
  avg: 75.98
  last: 66.77
  seeds: [1, 2]
cifar100_simplecil split=5-5:
  avg: 87.57
  last: 81.29
  seeds: [1]
