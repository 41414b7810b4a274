"""Running from the store: loading modules, and the drop-in for CuPy."""
