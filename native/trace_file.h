// The file in memory to which a traced command's stages write. kcache/tools/command/trace.py has
// the same layout.

#pragma once

#include <stdint.h>

#define TRACE_VARIABLE "KCACHE_TRACE" // holds the file's descriptor

struct trace_file {
    uint64_t size; // of all notes so far, even if they did not fit
    // Each note is a tag, a letter for the stage, a text and a NUL.
    char notes[(32 << 20) - sizeof(uint64_t)];
};
