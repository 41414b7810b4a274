// Runs a compiler command that has missed, as a child that its caller can't tell from this process.

#pragma once

#include "fields.h"

// Describes where stdout and stderr go, as far as a compiler's output depends on that. Returns
// false if either is closed.
bool describe_streams(char *text, size_t size);

// Runs the program with the VARIABLE fields of `answer` as its environment, and passes on its
// output and this process's signals. Adds its trace, output and use of resources to `result`.
// Returns its wait status, or -1 if it was not started.
int run_traced(const char *program, char **words, const struct fields *answer,
               struct fields *result);

// Ends this process as one with this wait status has ended.
_Noreturn void end_as(int status);

// Returns false, with errno set, unless all the bytes were written.
bool write_all(int fd, const char *bytes, size_t size);
