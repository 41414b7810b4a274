// A substitute for client.so, with which clients.py adds up the time spent in calls to compilers.
// It forwards each call to the library that STOPWATCH_CLIENT names, or else to the real compiler.

#include "../native/hook.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static call_handler *handler = pass_on;
static _Atomic long nanoseconds;
static __thread int depth; // a compiler may call itself

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

__attribute__((constructor)) static void start(void) {
    const char *client = getenv("STOPWATCH_CLIENT");
    if (client) {
        handler = dlsym(dlopen(client, RTLD_NOW), "kcache_handle");
    }
}

__attribute__((destructor)) static void finish(void) {
    (void)fprintf(stderr, "\n%f\n", (double)nanoseconds / 1e9);
}

EXPORTED uintptr_t kcache_handle(const struct call *call) {
    long started = now();
    depth++;
    uintptr_t result = handler(call);
    nanoseconds += --depth ? 0 : now() - started;
    return result;
}
