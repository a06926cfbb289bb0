"""All that a run writes, and its migrations."""
