// The thunks: the functions that a program reaches in place of a compiler's own, one for each hook.

#pragma once

#include "../hook.h"

extern struct hook hooks[MOST_HOOKS];

// Returns the thunk for hooks[number]. A thunk hands its call to client.so, which is loaded at the
// first call.
any_function *thunk(size_t number);

// Loads client.so, and returns one of its functions, or NULL.
void *client_function(const char *name);
