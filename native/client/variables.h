// The process's environment, or the one that it started with if it has cleared that since.

#pragma once

char **variables(void);
const char *value_of(const char *start); // which is a name and an equals sign
