"""Serve any program's NVRTC and nvJitLink calls, which the C library in native/ intercepts."""
