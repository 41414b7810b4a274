"""NVRTC, its worker processes, and the tracking of what it reads."""
