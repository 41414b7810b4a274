"""Kernels as users describe them: arguments, manifests and recordings."""
