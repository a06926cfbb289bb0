"""Features, prediction rules and metrics."""
