#pragma once

// Starts the command of a plain `kcache run`, and so spares it the wait for Python. `script` is the
// path of kcache-python. Returns NULL if Python has anything to decide or to report before that. If
// Python has work when the command ends, returns the variable that hands the command over to it.
const char *run_if_plain(char **arguments, char **inherited, const char *script);
