// Reads the environment in a way that still works after the program has cleared it.

#pragma once

// Returns the current environment or, if that has lost KCACHE_RUN_SPAWN, the one that the process
// started with.
char **variables(void);

// Returns a variable's value, or NULL. `start` is its name and an equals sign, as in "HOME=".
const char *value_of(const char *start);
