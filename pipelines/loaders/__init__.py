"""From image ids to batches."""
