"""Speculative compiles: kernels that the service builds on idle cores before they are requested."""
