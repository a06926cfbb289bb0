"""From files to batches: datasets, the scenario, the sampler, augmentation and loaders."""
