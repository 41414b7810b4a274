"""nvcc, gcc and g++ as commands, which run as they were given while a tracer watches them."""
