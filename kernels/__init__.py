"""Arrays and numbers in, arrays out: the NumPy reference, the Numba kernels and the CUDA kernels."""
