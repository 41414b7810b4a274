"""Recordings and the journal: the kernels that programs requested, as JSON lines."""
