#include "texts.h"

#include "system.h"

static char texts[1 << 18], *next_text = texts;

bool is_full(void) { return next_text > texts + sizeof texts - PATH_MAX; }

// Returns a copy of `text` up to its first `stop`, or of all of it, after the last text returned.
static char *copied(const char *text, char stop) {
    char *start = next_text;
    for (; *text && *text != stop; text++) {
        *next_text = *text;
        next_text += next_text < texts + sizeof texts - 2;
    }
    *next_text = 0;
    return start;
}

// Ends the text that starts at `start`, so that later ones don't add to it.
static char *ended(char *start) {
    next_text += next_text < texts + sizeof texts - 2;
    return start;
}

char *up_to(const char *text, char stop) { return ended(copied(text, stop)); }

char *joined(const char **parts) {
    char *start = next_text;
    while (*parts) {
        copied(*parts++, 0);
    }
    return ended(start);
}

char *decimal(unsigned long number) {
    char digits[24], *start = digits + sizeof digits - 1;
    *start = 0;
    do {
        *--start = (char)('0' + number % 10);
    } while (number /= 10);
    return JOINED(start);
}

char *next_item(const char **rest) {
    if (!*rest) {
        return NULL;
    }
    char *item = up_to(*rest, ':');
    const char *end = after(*rest, item);
    *rest = end && *end ? end + 1 : NULL;
    return item;
}

bool has_any(const char *text, const char *characters) {
    for (; *text; text++) {
        for (const char *each = characters; *each; each++) {
            if (*text == *each) {
                return true;
            }
        }
    }
    return false;
}

char *parent(const char *path) {
    char *copy = JOINED(path), *slash = copy;
    for (char *at = copy; *at; at++) {
        slash = *at == '/' ? at : slash;
    }
    *slash = 0;
    return copy;
}
