"""The back end of Triton: all of its stages from the IR to a cubin."""
