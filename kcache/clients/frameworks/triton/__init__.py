"""The adapter for Triton: its kernels, tunings and launchers."""
