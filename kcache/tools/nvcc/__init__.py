"""nvcc, run as CuPy runs it: once for a cubin, and twice for separate compilation."""
