// Makes strings in one static buffer, since the launcher has no malloc and frees nothing.

#pragma once

#include <stdbool.h>

#define JOINED(...) joined((const char *[]){__VA_ARGS__, NULL})

// Returns whether the buffer is nearly used up. Some text may then be cut short, now or soon, so no
// command may be started.
bool is_full(void);

// Returns a copy of `text` up to its first `stop`, or of all of it.
char *up_to(const char *text, char stop);

char *joined(const char **parts);

char *decimal(unsigned long number);

// Returns the next item of a list that colons separate, and moves `rest` on. NULL is the end.
char *next_item(const char **rest);

bool has_any(const char *text, const char *characters);

char *parent(const char *path);
