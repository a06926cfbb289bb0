"""The loops over tasks, stages and steps."""
