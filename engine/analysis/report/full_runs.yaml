# Mean scores of our full-length runs, by preset. `python bench/full_runs.py` writes this file.
cifar100_quick:
  avg: 75.81
  last: 66.72
  seeds: [1]
