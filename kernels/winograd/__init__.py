"""Winograd's F(4 × 4, 3 × 3) convolution (Lavin and Gray, 2016), in fp32 on a CPU.

A tile of 4 × 4 outputs takes 36 multiplications for each pair of channels, where a direct convolution takes
144: Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A, for a filter g and a 6 × 6 tile d of the input. cuDNN does this on a GPU,
but oneDNN does not on a CPU. The relative error is a few 10⁻⁶. It would be too large in half precision.
"""
