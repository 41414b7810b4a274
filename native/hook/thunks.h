// The functions that stand in for a compiler's, one for each hook.

#pragma once

#include "../hook.h"

extern struct hook hooks[MOST_HOOKS];

// The function that hands a call of hooks[number] to client.so, which the first call loads.
any_function *thunk(size_t number);

// Tells `kcache run` that this process may have compiled unseen, so that an audit does not pass.
void flag_lost_call(void);
