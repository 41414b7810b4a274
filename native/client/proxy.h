// The way to the proxy: the Python process that decides what becomes of each call.

#pragma once

#include "fields.h"

// The answer has no fields if the proxy can't be reached, or if what it said was damaged.
struct fields ask_proxy(const struct fields *call);
