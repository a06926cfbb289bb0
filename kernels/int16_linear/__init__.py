"""A frozen linear layer in 16-bit integers, for CPUs with AVX2."""
