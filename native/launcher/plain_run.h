#pragma once

// Executes the command of a plain `kcache run -- COMMAND`, and so spares it the start of Python.
// Returns if Python has anything to decide or to report. `script` is the path of kcache-python.
void run_if_plain(char **arguments, char **inherited, const char *script);
