"""Numba kernels. Each file holds a kernel, and the plain Python that packs its weights and cuts it into jobs."""
