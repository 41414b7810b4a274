"""Errors, locks, text, units and settings. Nothing here knows of kernels."""
