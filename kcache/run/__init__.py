"""`kcache run`: set up a command's environment, start the command, and supervise it."""
