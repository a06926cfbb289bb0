# Mean scores of our full-length runs, by preset. `python bench/full_runs.py` writes this file.
{}
