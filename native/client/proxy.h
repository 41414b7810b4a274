// The connection to the proxy: the Python process that answers each compile, or leaves it to the
// real library. kcache/clients/native/proxy.py is the other end.

#pragma once

#include "fields.h"

#include <sys/types.h>

// Sends a call to the proxy, starting the proxy if necessary, and returns its answer. The answer
// has no fields if the proxy can't be reached, or if its reply was damaged. The proxy stays while
// the process `client` runs.
struct fields ask_proxy(const struct fields *call, pid_t client);
