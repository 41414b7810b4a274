"""The client `commands`: nvcc, gcc and g++, when a program starts them as processes."""
