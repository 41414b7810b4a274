// The hook's writes to the log of `kcache run`, which kcache/ipc/run_state.py describes.

#pragma once

// Tells `kcache run` that this process may have compiled without kcache seeing it, so that an audit
// fails.
void flag_lost_call(void);

// Logs that a library has been loaded, if the run watches for its path.
void note_library(const char *path);

// Logs that this process's program has started, if the run watches for its path.
void note_program(void);
