// A call or an answer, as a list of fields. kcache/clients/native/fields.py lists their tags.
//
// A field is a tag, a length as a little-endian uint32, so many bytes, and a NUL.

#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MOST_BYTES = 1 << 30 };

struct fields {
    char *bytes;
    size_t size, room;
    bool is_incomplete; // there was no memory for one of them
};

struct field {
    char tag;
    const char *bytes; // NULL before the first one, and after the last
    size_t size;
};

void add_field(struct fields *fields, char tag, const void *bytes, size_t size);
void add_text(struct fields *fields, char tag, const char *text); // nothing if it is NULL
// Adds the fields that lie between two offsets in `from`.
void append_fields(struct fields *fields, const struct fields *from, size_t start, size_t end);
void free_fields(struct fields *fields);

// Keeps the field from being found again.
void hide_fields(struct fields *fields, char tag);

bool is_well_formed(const struct fields *fields);
struct field next_field(const struct fields *fields, struct field previous);
struct field find_field(const struct fields *fields, char tag);
