"""CuPy as a client: its profile, and the drop-in that takes over its compiles."""
