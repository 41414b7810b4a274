// Starts the command of a `kcache run`, in the place of this process or as its child.

#pragma once

struct command {
    char **arguments, **variables;
    const char *folders; // the value of PATH, or NULL
};

// Executes the command as a shell would find it. Returns if it is missing or needs any more care.
void execute(struct command command);

// Starts the command as a child, as kcache/run/supervisor.py would, and leaves all signals blocked.
// `variables` must have room for one more. Returns the variable with which `python` takes over as
// the parent, or NULL if nothing was started and this process is as it was.
const char *start_as_child(struct command command, const char *python);
