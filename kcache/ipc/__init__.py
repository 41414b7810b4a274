"""How kcache's processes find, start and talk to each other."""
