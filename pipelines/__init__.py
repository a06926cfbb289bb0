"""From files to batches: datasets, the scenario, the sampling plan, augmentation and loaders."""

from cpns.configs.released import stand_in

errors = stand_in("cpns.pipelines.errors")
