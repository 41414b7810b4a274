"""Descriptions of kernels to build: `Kernel` arguments, manifests, recordings and the journal."""
