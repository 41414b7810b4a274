"""NVRTC as a tool: its options, the tracking of what it reads, and precompiled headers."""
