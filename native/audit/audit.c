// The half of the native client that every process under `kcache run` has, by way of LD_AUDIT.
//
// When a compiler is loaded, its symbol table is swapped for a copy that leads to the thunks here.
// That catches linked calls, dlsym and ctypes alike. The first call then loads the other half.
//
// It uses no libc, since the loader would give it a second one, with a heap and threads of its own.

#define _GNU_SOURCE
#include "audit.h"
#include "../hook.h"

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stddef.h>

enum { MOST_HOOKS = 1024, MOST_TABLES = 16, MOST_SYMBOLS = 1024 };

// The loader calls la_objopen and la_objclose under its own lock.
static struct hook hooks[MOST_HOOKS];
static bool is_taken[MOST_HOOKS];
static ElfW(Sym) tables[MOST_TABLES][MOST_SYMBOLS];
static const struct link_map *table_owners[MOST_TABLES];
static const struct link_map *libc, *libdl;
static call_handler *handler;
static bool has_started, is_recent_glibc;

static bool is_equal(const char *one, const char *other) {
    return starts_with(one, other) && starts_with(other, one);
}

static const char *file_name(const char *path) {
    const char *name = path;
    for (; *path; path++) {
        name = *path == '/' ? path + 1 : name;
    }
    return name;
}

// The entry, if the loader has made its address absolute, as it does unless it is read-only.
static ElfW(Dyn) * dynamic_entry(const struct link_map *map, ElfW(Sxword) tag) {
    ElfW(Dyn) *entry = map->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) {
        entry++;
    }
    return entry->d_tag == tag && entry->d_un.d_ptr >= map->l_addr ? entry : NULL;
}

static void *dynamic_table(const struct link_map *map, ElfW(Sxword) tag) {
    const ElfW(Dyn) *entry = dynamic_entry(map, tag);
    return entry ? (void *)entry->d_un.d_ptr : NULL;
}

// Only a hash table says how many symbols there are.
static size_t count_symbols(const struct link_map *map) {
    const uint32_t *hash = dynamic_table(map, DT_HASH);
    if (hash || !(hash = dynamic_table(map, DT_GNU_HASH))) {
        return hash ? hash[1] : 0;
    }
    const uint32_t first = hash[1], *buckets = hash + 4 + 2 * (size_t)hash[2];
    const uint32_t *chains = buckets + hash[0];
    uint32_t last = 0;
    for (uint32_t i = 0; i < hash[0]; i++) {
        last = buckets[i] > last ? buckets[i] : last;
    }
    while (last >= first && !(chains[last - first] & 1)) {
        last++;
    }
    return last >= first ? last + 1 : first;
}

static bool is_function(const ElfW(Sym) * symbol) {
    return symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
}

// Before glibc 2.34 these are in libdl, which each compiler depends on.
static void *loaders_function(const char *name) {
    const struct link_map *maps[] = {libc, libdl};
    for (int i = 0; i < 2; i++) {
        const ElfW(Sym) *symbols = maps[i] ? dynamic_table(maps[i], DT_SYMTAB) : NULL;
        const char *names = symbols ? dynamic_table(maps[i], DT_STRTAB) : NULL;
        for (size_t n = 0, count = names ? count_symbols(maps[i]) : 0; n < count; n++) {
            if (is_function(&symbols[n]) && is_equal(names + symbols[n].st_name, name)) {
                return (void *)(maps[i]->l_addr + symbols[n].st_value);
            }
        }
    }
    return NULL;
}

static call_handler *load_handler(void) {
    __typeof__(dlmopen) *load = loaders_function("dlmopen");
    __typeof__(dlsym) *find = loaders_function("dlsym");
    void *client = load && find ? load(LM_ID_BASE, "$ORIGIN/client.so", RTLD_NOW) : NULL;
    call_handler *found = client ? find(client, "kcache_handle") : NULL;
    return found ? found : pass_on;
}

__attribute__((noinline)) static uintptr_t enter(const struct call *call) {
    call_handler *known = __atomic_load_n(&handler, __ATOMIC_ACQUIRE);
    if (!known) {
        __atomic_store_n(&handler, known = load_handler(), __ATOMIC_RELEASE);
    }
    return known(call);
}

// One thunk for each hook. They are numbered in octal.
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

// A table would have to be relocated at the start of every process.
static any_function *thunk(size_t number) {
    switch (number) { EACH_HOOK(CASE) default: return NULL; }
}
// clang-format on

// Those that take no program are left alone, so that asking for a version loads nothing.
static bool is_caught(const char *name, const ElfW(Sym) * symbol) {
    static const char *const left_alone[] = {"nvrtcVersion", "nvrtcGetErrorString",
                                             "nvrtcGetNumSupportedArchs", "nvrtcGetSupportedArchs",
                                             "nvJitLinkVersion"};
    bool result = is_function(symbol);
    for (size_t i = 0; i < sizeof left_alone / sizeof *left_alone; i++) {
        result = result && !is_equal(name, left_alone[i]);
    }
    name += starts_with(name, "__") ? 2 : 0;
    return result && (starts_with(name, "nvrtc") || starts_with(name, "nvJitLink") ||
                      is_equal(name, "nvvmCompileProgram"));
}

// All of its functions or none, since a program that is only partly seen can't be answered.
static void catch_calls(const struct link_map *map) {
    const ElfW(Sym) *symbols = dynamic_table(map, DT_SYMTAB);
    const char *names = dynamic_table(map, DT_STRTAB);
    size_t count = symbols && names ? count_symbols(map) : 0, needed = 0, room = 0, table = 0;
    for (size_t n = 0; n < count; n++) {
        needed += is_caught(names + symbols[n].st_name, &symbols[n]);
    }
    for (size_t n = 0; n < MOST_HOOKS; n++) {
        room += !is_taken[n];
    }
    while (table < MOST_TABLES && table_owners[table]) {
        table++;
    }
    if (!needed || needed > room || count > MOST_SYMBOLS || table == MOST_TABLES) {
        return;
    }
    table_owners[table] = map;
    for (size_t n = 0, next = 0; n < count; n++) {
        const char *name = names + symbols[n].st_name;
        tables[table][n] = symbols[n];
        if (is_caught(name, &symbols[n])) {
            while (is_taken[next]) {
                next++;
            }
            is_taken[next] = true;
            hooks[next] = (struct hook){(void *)(map->l_addr + symbols[n].st_value), name, map};
            tables[table][n].st_value = (uintptr_t)thunk(next) - map->l_addr;
        }
    }
    dynamic_entry(map, DT_SYMTAB)->d_un.d_ptr = (uintptr_t)tables[table];
}

EXPORTED unsigned la_version(unsigned version) {
    is_recent_glibc = version >= 2; // 2.35 or later
    return is_recent_glibc ? 2 : version;
}

EXPORTED void la_activity(uintptr_t *cookie, unsigned flag) {
    (void)cookie;
    has_started = has_started || flag == LA_ACT_CONSISTENT;
}

// It runs before the library is relocated, and so before anything has taken an address from it.
EXPORTED unsigned la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie) {
    const char *name = file_name(map->l_name);
    *cookie = 0;
    if (space != LM_ID_BASE) {
        return 0;
    }
    if (starts_with(name, "libc.so")) {
        libc = map;
        return 0;
    }
    if (!has_started && name != map->l_name) { // the program and the kernel's library have no path
        make_room_for_tls(map, is_recent_glibc);
    }
    if (starts_with(name, "libdl.so")) {
        *cookie = (uintptr_t)(libdl = map);
    } else if (starts_with(name, "libnvrtc") || starts_with(name, "libnvJitLink") ||
               starts_with(name, "libnvvm")) {
        *cookie = (uintptr_t)map;
        catch_calls(map);
    }
    return 0;
}

// This also runs at exit, when other threads may still compile. So nothing is wiped.
EXPORTED unsigned la_objclose(uintptr_t *cookie) {
    const struct link_map *map = (const struct link_map *)*cookie;
    for (size_t n = 0; map && n < MOST_HOOKS; n++) {
        is_taken[n] = is_taken[n] && hooks[n].library != map;
    }
    for (size_t n = 0; map && n < MOST_TABLES; n++) {
        table_owners[n] = table_owners[n] == map ? NULL : table_owners[n];
    }
    libdl = libdl == map ? NULL : libdl;
    return 0;
}
