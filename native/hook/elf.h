// Reads and patches the ELF objects that the loader has mapped.

#pragma once

#include "libc.h"

typedef struct dl_phdr_info object;

// The object that holds the address. Its `dlpi_phdr` is NULL if there is none.
object object_at(uintptr_t address);

// The name that the linker gave it. patchelf changes a soname, but not the version definitions.
const char *linked_name(const object *object);

// Returns the number of its dynamic symbols, and sets the two tables.
size_t dynamic_symbols(const object *object, ElfW(Sym) * *symbols, const char **names);

// Writes to the object's memory, whatever its protection. False if the system forbids that.
bool overwrite(const object *object, void *place, uintptr_t value);

// Adds a jump to `target` in the unused bytes behind one of the object's segments. Returns its
// address, which dladdr takes for a part of the object, or 0 if there is no room or permission.
uintptr_t add_trampoline(const object *object, uintptr_t target);

// Replaces each address that the loader has bound, in any object, by what `replacement` gives.
void rebind(uintptr_t (*replacement)(uintptr_t));
