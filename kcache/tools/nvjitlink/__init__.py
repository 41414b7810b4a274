"""nvJitLink, which links device code with no GPU and no driver."""
