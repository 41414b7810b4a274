"""The GPU side of `kcache.load` and `kcache.lease`: modules, kernels and device leases."""
