// Reads and patches the ELF objects that the dynamic loader has mapped into this process.

#pragma once

#include "libc.h"

typedef struct dl_phdr_info object;

// Returns the object that contains the address. The result's `dlpi_phdr` is NULL if none does.
object object_at(uintptr_t address);

// Returns the soname that the object was linked with. This prefers the name in the version
// definitions, which patchelf leaves alone when it changes a soname.
const char *linked_name(const object *object);

// Finds the object's dynamic symbol table and string table, and returns the number of symbols.
size_t dynamic_symbols(const object *object, ElfW(Sym) * *symbols, const char **names);

// Writes one word of the object's memory, even on a read-only page. Returns false if the system
// forbids that.
bool overwrite(const object *object, void *place, uintptr_t value);

// Writes a jump to `target` into the padding after one of the object's read-only segments, so that
// dladdr attributes the jump's address to the object. Returns that address, or 0 if there is no
// room or the system forbids the write.
uintptr_t add_trampoline(const object *object, uintptr_t target);

// Passes each symbol address that the loader has already bound, in every loaded object, through
// `replacement`, and stores the result in its place.
void rebind(uintptr_t (*replacement)(uintptr_t));
