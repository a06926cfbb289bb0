"""Each file here is one command. It parses the arguments, makes one call and prints the result.

A command imports the engine only once its arguments are parsed, so that `--help` does not wait for PyTorch.
"""
