"""Ship the cache folder of a library that kcache can't see into, as one entry."""
