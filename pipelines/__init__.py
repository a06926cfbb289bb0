"""From files to batches: datasets, the scenario, the sampling plan, augmentation and loaders."""
