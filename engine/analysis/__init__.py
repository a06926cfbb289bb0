"""Reports and figures from stored runs."""
