// Named by its absolute path.
