#include "elf.h"

#include "run_log.h"
#include "thunks.h"

struct hook hooks[MOST_HOOKS];

// Loads client.so from this library's folder. $ORIGIN can't be used: a sanitizer wraps dlopen, and
// $ORIGIN would then be the sanitizer's folder.
static void *load_client(void) {
    static const char name[] = "client.so";
    const char *own = object_at((uintptr_t)load_client).dlpi_name;
    size_t folder_size = strlen(own) - strlen("hook.so");
    char path[PATH_MAX + sizeof name];
    if (!dlopen || !dlsym || folder_size > PATH_MAX) {
        return NULL;
    }
    for (size_t i = 0; i < folder_size + sizeof name; i++) {
        path[i] = (char)(i < folder_size ? own[i] : name[i - folder_size]);
    }
    return dlopen(path, RTLD_NOW);
}

void *client_function(const char *name) {
    void *client = load_client();
    void *found = client ? dlsym(client, name) : NULL;
    if (!found) { // for example, in a container whose glibc is too old for client.so
        flag_lost_call();
    }
    return found;
}

// Returns client.so's entry point. If that can't be loaded, calls go straight to the real library.
static call_handler *load_handler(void) {
    call_handler *found = client_function("kcache_handle");
    return found ? found : pass_on;
}

__attribute__((noinline)) static uintptr_t enter(const struct call *call) {
    static call_handler *handler;
    call_handler *known = __atomic_load_n(&handler, __ATOMIC_ACQUIRE);
    if (!known) {
        __atomic_store_n(&handler, known = load_handler(), __ATOMIC_RELEASE);
    }
    return known(call);
}

// These macros define MOST_HOOKS thunks. They paste digits together, so the numbers are octal.
// clang-format off
#define THUNK(n) static uintptr_t thunk_##n(PARAMETERS) { \
    return enter(&(struct call){&hooks[n], __builtin_return_address(0), \
        {w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11}, {n0, n1, n2, n3, n4, n5, n6, n7}}); }
#define CASE(n) case n: return thunk_##n;
#define EACH_8(f, n) f(n##0) f(n##1) f(n##2) f(n##3) f(n##4) f(n##5) f(n##6) f(n##7)
#define EACH_64(f, n) EACH_8(f, n##0) EACH_8(f, n##1) EACH_8(f, n##2) EACH_8(f, n##3) \
    EACH_8(f, n##4) EACH_8(f, n##5) EACH_8(f, n##6) EACH_8(f, n##7)
#define EACH_512(f, n) EACH_64(f, n##0) EACH_64(f, n##1) EACH_64(f, n##2) EACH_64(f, n##3) \
    EACH_64(f, n##4) EACH_64(f, n##5) EACH_64(f, n##6) EACH_64(f, n##7)
#define EACH_HOOK(f) EACH_512(f, 00) EACH_512(f, 01)

EACH_HOOK(THUNK)

// This is a switch because a table of pointers would have to be relocated in every new process.
any_function *thunk(size_t number) {
    switch (number) { EACH_HOOK(CASE) default: return NULL; }
}
// clang-format on
