// Found along the search path.
