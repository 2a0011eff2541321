"""All Numba code. A kernel with a NumPy fallback gives bit-identical results to that fallback."""
