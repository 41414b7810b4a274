// Shared by the two files of the audit library.

#pragma once

#include <link.h>
#include <stdbool.h>

static inline bool starts_with(const char *text, const char *start) {
    while (*start && *start == *text) {
        start++, text++;
    }
    return !*start;
}

// Call it for each library of a starting program but libc. It may start the program again.
void make_room_for_tls(const struct link_map *map, bool can_be_tuned);
