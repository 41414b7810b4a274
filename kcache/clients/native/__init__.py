"""Any program that calls NVRTC or nvJitLink, by way of the C library in native/."""
