"""CuPy as a client: the compilers that it uses, and the drop-in that takes over its compiles."""
