// The calls that only nvJitLink has.
//
// It compiles PTX as soon as that is added, and says then if it is wrong. So the desk is asked
// whether the real library would take it, and if so, it is held back. To keep their order, so are
// the inputs that follow it.

#define _GNU_SOURCE
#include "real.h"

#include <string.h>
#include <sys/stat.h>

enum { INPUT_PTX = 2 };

uintptr_t create_link(const struct call *call, struct program *link) {
    uintptr_t result = 0;
    if ((link = create(call, &result))) {
        add_texts(link, OPTION, ARGUMENT(const char *const *, 2), ARGUMENT(int, 1));
    }
    return result;
}

// Gives the real library those that were held back. Each is a KIND, a DATA or STAMP, and any NAME.
void give_inputs(struct program *link) {
    size_t number = 0;
    for (struct field each = {0};
         link->inputs_given < link->inputs_added && (each = next_field(&link->call, each)).bytes;) {
        if (each.letter != KIND || number++ < link->inputs_given) {
            continue;
        }
        struct field content = next_field(&link->call, each),
                     name = next_field(&link->call, content);
        uintptr_t named = name.letter == NAME ? (uintptr_t)name.bytes : 0;
        struct call add = {.hook = link->add_file, .words = {(uintptr_t)link->handle, 0, named}};
        memcpy(&add.words[1], each.bytes, sizeof(int));
        if (content.letter == DATA) {
            add.hook = link->add_data;
            add.words[2] = (uintptr_t)content.bytes;
            add.words[3] = content.size;
            add.words[4] = named;
        }
        call_real(&add);
        link->inputs_given++;
    }
}

static uintptr_t add(const struct call *call, struct program *link, struct field content,
                     const char *name) {
    if (!link || link->state != COLLECTING || !content.bytes) {
        return leave_to_real(call, link);
    }
    size_t before = link->call.size;
    add_field(&link->call, KIND, &(int){ARGUMENT(int, 1)}, sizeof(int));
    add_field(&link->call, content.letter, content.bytes, content.size);
    add_text(&link->call, NAME, name);
    if (link->call.is_incomplete) {
        link->call.size = before;
    } else if (ARGUMENT(int, 1) == INPUT_PTX || link->inputs_given < link->inputs_added) {
        struct fields answer = ask(call, &link->call);
        bool would_be_taken = find_field(&answer, STATUS).size == 1;
        free_fields(&answer);
        if (would_be_taken) {
            *(content.letter == DATA ? &link->add_data : &link->add_file) = call->hook;
            link->inputs_added++;
            return SUCCESS;
        }
    }
    give_inputs(link);
    link->inputs_given = ++link->inputs_added;
    uintptr_t result = call_real(call);
    add_text(&link->call, NOT_UNDERSTOOD, is_success(result) ? NULL : call->hook->name);
    return result;
}

uintptr_t add_data(const struct call *call, struct program *link) {
    struct field content = {DATA, ARGUMENT(const char *, 2), ARGUMENT(size_t, 3)};
    return add(call, link, content, ARGUMENT(const char *, 4));
}

// The desk reads the file later, and goes by its stamp to tell that it is still the same.
uintptr_t add_file(const struct call *call, struct program *link) {
    const char *path = ARGUMENT(const char *, 2);
    struct stat status;
    if (!path || stat(path, &status)) {
        return leave_to_real(call, link);
    }
    uint64_t stamp[] = {status.st_ino, status.st_size,
                        status.st_ctim.tv_sec * UINT64_C(1000000000) + status.st_ctim.tv_nsec};
    return add(call, link, (struct field){STAMP, (const char *)stamp, sizeof stamp}, path);
}
