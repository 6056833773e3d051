"""Hand-written CUDA kernels, compiled at run time and launched through CuPy."""
