"""`kcache run`: what a command's processes inherit, and how they are watched over."""
