"""The adapter for JAX: the executables that XLA compiles for it."""
