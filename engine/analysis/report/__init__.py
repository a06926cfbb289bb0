"""Tables and figures from stored runs. Nothing here imports PyTorch."""
