// The encoding of a call to the proxy, and of its answer, as a list of tagged fields.
// kcache/clients/native/fields.py defines the tags, and the build generates tags.h from it.
//
// A field is a one-byte tag, a length as a little-endian uint32, that many bytes, and a NUL.

#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MOST_BYTES = 1 << 30 };

struct fields {
    char *bytes;
    size_t size, room;
    bool is_incomplete; // a field was dropped, for lack of memory or for exceeding MOST_BYTES
};

struct field {
    char tag;
    const char *bytes; // NULL means no field: before the first, after the last, or not found
    size_t size;
};

void add_field(struct fields *fields, char tag, const void *bytes, size_t size);
void add_text(struct fields *fields, char tag, const char *text); // does nothing if `text` is NULL
// Appends the fields that lie between two byte offsets in `from`.
void append_fields(struct fields *fields, const struct fields *from, size_t start, size_t end);
void free_fields(struct fields *fields);

// Blanks the tag of every field that has it, so that find_field no longer returns those fields.
void hide_fields(struct fields *fields, char tag);

bool is_well_formed(const struct fields *fields);
struct field next_field(const struct fields *fields, struct field previous);
struct field find_field(const struct fields *fields, char tag);
