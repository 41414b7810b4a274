"""General helpers for errors, locks, text, units and processes. None depends on kernels."""
