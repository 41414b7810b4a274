"""The compilers. Each has a folder here, and `tool.py` says what it must offer."""
