"""What users write: settings, kernels as arguments, manifests and recordings."""
