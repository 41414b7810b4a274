#include "fields.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { HEAD = 5 }; // the size of a field's tag and length

// Extends the buffer by `size` bytes and returns their start. Returns NULL, and marks the list as
// incomplete, if memory runs out or the list would exceed MOST_BYTES.
static char *grow(struct fields *fields, size_t size) {
    size_t end = fields->size + size;
    if (size > MOST_BYTES || end > fields->room) {
        char *grown = size <= MOST_BYTES && end <= MOST_BYTES ? realloc(fields->bytes, 2 * end) : 0;
        if (!grown) {
            fields->is_incomplete = true;
            return NULL;
        }
        fields->bytes = grown;
        fields->room = 2 * end;
    }
    fields->size = end;
    return fields->bytes + end - size;
}

void add_field(struct fields *fields, char tag, const void *bytes, size_t size) {
    char *start = grow(fields, size > MOST_BYTES ? size : HEAD + size + 1);
    if (start) {
        uint32_t length = size;
        start[0] = tag;
        memcpy(start + 1, &length, sizeof length);
        memcpy(start + HEAD, bytes, size);
        start[HEAD + size] = '\0';
    }
}

void append_fields(struct fields *fields, const struct fields *from, size_t start, size_t end) {
    char *added = start < end ? grow(fields, end - start) : NULL;
    if (added) {
        memcpy(added, from->bytes + start, end - start);
    }
}

void add_text(struct fields *fields, char tag, const char *text) {
    if (text) {
        add_field(fields, tag, text, strlen(text));
    }
}

void free_fields(struct fields *fields) {
    free(fields->bytes);
    *fields = (struct fields){0};
}

struct field next_field(const struct fields *fields, struct field previous) {
    size_t start =
        previous.bytes ? (size_t)(previous.bytes - fields->bytes) + previous.size + 1 : 0;
    uint32_t length = 0;
    if (fields->size - start <= HEAD) {
        return (struct field){0};
    }
    memcpy(&length, fields->bytes + start + 1, sizeof length);
    if (length >= fields->size - start - HEAD || fields->bytes[start + HEAD + length]) {
        return (struct field){0};
    }
    return (struct field){fields->bytes[start], fields->bytes + start + HEAD, length};
}

bool is_well_formed(const struct fields *fields) {
    size_t size = 0;
    for (struct field each = {0}; (each = next_field(fields, each)).bytes;) {
        size += HEAD + each.size + 1;
    }
    return size == fields->size;
}

struct field find_field(const struct fields *fields, char tag) {
    struct field each = {0};
    while ((each = next_field(fields, each)).bytes && each.tag != tag) {
    }
    return each;
}

void hide_fields(struct fields *fields, char tag) {
    for (struct field each = {0}; (each = next_field(fields, each)).bytes;) {
        if (each.tag == tag) {
            fields->bytes[each.bytes - fields->bytes - HEAD] = ' ';
        }
    }
}
