"""Precompiled headers (PCH), which spare NVRTC from parsing the same includes again."""
