"""Binaries on a device: modules, kernels and leases."""
