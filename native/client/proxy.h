// The connection to the proxy: the Python process that answers each compile, or leaves it to the
// real library. kcache/clients/native/proxy.py is the other end.

#pragma once

#include "fields.h"

// Sends a call to the proxy, starting the proxy if necessary, and returns its answer. The answer
// has no fields if the proxy can't be reached, or if its reply was damaged.
struct fields ask_proxy(const struct fields *call);
