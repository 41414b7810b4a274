"""Errors, locks, text, units and processes. Nothing here knows of kernels."""
