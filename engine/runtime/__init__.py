"""How this machine computes: ranks, precision, compiling, streams and CUDA graphs."""
