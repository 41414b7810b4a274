"""The clients that request kernels: CuPy, any other program, and `kcache.load`.

Each turns its own calls into jobs.
"""
