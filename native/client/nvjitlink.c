// The handlers for nvJitLink's functions.
//
// nvJitLink compiles PTX as soon as it is added, and reports any errors in it then. To save that
// compile, inputs are held back from the real library. From the first PTX input on, the proxy is
// asked whether nvJitLink would accept each input, after those before it, with no error and no
// message. Inputs are held back for as long as the answer is yes.
//
// Every input is copied, because the program may change its buffer or file right after the call.

#define _GNU_SOURCE
#include "common.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { INPUT_PTX = 2 };

uintptr_t create_link(const struct call *call, struct program *link) {
    uintptr_t result = 0;
    if ((link = create(call, &result))) {
        add_field(&link->call, LINK, (const void *)&link->handle, sizeof link->handle);
        add_environment(&link->call);
        add_texts(link, OPTION, ARGUMENT(const char *const *, 2), ARGUMENT(int, 1));
        link->inputs_start = link->given_end = link->chained_end = link->call.size;
    }
    return result;
}

// Copies a field's bytes to an address that stays valid until the link is destroyed. A pointer into
// `link->call` would not, because that buffer moves as it grows.
static uintptr_t lasting_copy(struct program *link, struct field field) {
    struct input_copy *copy = malloc(sizeof *copy + field.size + 1);
    if (!copy) {
        return 0; // the real library reports a null input as an error
    }
    copy->next = link->copies;
    link->copies = copy;
    return (uintptr_t)memcpy(copy->bytes, field.bytes, field.size + 1);
}

// In `link->call`, each input is a KIND field, a DATA or FILE_DATA field, and an optional NAME.
void give_inputs(struct program *link) {
    for (struct field each = {0};
         link->holds_back && (each = next_field(&link->call, each)).bytes;) {
        if (each.tag != KIND || each.bytes < link->call.bytes + link->given_end) {
            continue;
        }
        struct field content = next_field(&link->call, each);
        struct field name = next_field(&link->call, content);
        struct call add = {.hook = hook_named(link->compiler, "nvJitLinkAddData"),
                           .words = {(uintptr_t)link->handle, 0, lasting_copy(link, content),
                                     content.size,
                                     name.tag == NAME ? lasting_copy(link, name) : 0}};
        memcpy(&add.words[1], each.bytes, sizeof(int));
        int status = (int)call_real(&add);
        link->late_failure = link->late_failure ? link->late_failure : status;
    }
    link->is_live = link->is_live || link->holds_back;
    link->holds_back = false;
}

// Asks the proxy whether the last input may be held back. The inputs that the proxy has already
// accepted are sent only as their digest, `link->chain`, so that a link's cost stays linear.
static struct fields ask_about_inputs(const struct call *call, const struct program *link) {
    struct fields step = {0};
    append_fields(&step, &link->call, 0, link->inputs_start);
    add_text(&step, CHAIN, link->chain);
    append_fields(&step, &link->call, link->chained_end, link->call.size);
    struct fields answer = ask(call, &step);
    free_fields(&step);
    return answer;
}

// Returns whether the last input may be held back, and if so, extends the chain to cover it.
static bool may_hold_back(const struct call *call, struct program *link) {
    struct fields answer = ask_about_inputs(call, link);
    if (find_field(&answer, SEND_ALL).bytes) {
        free_fields(&answer);
        link->chain[0] = '\0';
        link->chained_end = link->inputs_start;
        answer = ask_about_inputs(call, link);
    }
    struct field chain = find_field(&answer, NEXT_CHAIN);
    bool result = chain.bytes && chain.size < sizeof link->chain;
    if (result) {
        memcpy(link->chain, chain.bytes, chain.size + 1);
        link->chained_end = link->call.size;
    }
    free_fields(&answer);
    return result;
}

// Records an input, and then either holds it back or gives it to the real library.
static uintptr_t add(const struct call *call, struct program *link, struct field content,
                     const char *name) {
    if (!link || link->state != COLLECTING || !content.bytes || !content.size) {
        return leave_to_real(call, link);
    }
    size_t start = link->call.size;
    add_field(&link->call, KIND, &(int){ARGUMENT(int, 1)}, sizeof(int));
    add_field(&link->call, content.tag, content.bytes, content.size);
    add_text(&link->call, NAME, name);
    bool is_worth_asking = link->holds_back || (ARGUMENT(int, 1) == INPUT_PTX && !link->is_live);
    if (is_worth_asking && !link->call.is_incomplete && may_hold_back(call, link)) {
        link->holds_back = true;
        return SUCCESS;
    }
    size_t end = link->call.size;
    link->call.size = start; // give_inputs must skip this input, which call_real passes on below
    give_inputs(link);
    link->call.size = link->given_end = link->call.is_incomplete ? start : end;
    link->is_live = link->is_live || is_worth_asking;
    uintptr_t result = with_late_failure(link, call_real(call));
    add_text(&link->call, NOT_UNDERSTOOD, is_success(result) ? NULL : call->hook->name);
    return result;
}

uintptr_t add_data(const struct call *call, struct program *link) {
    struct field content = {DATA, ARGUMENT(const char *, 2), ARGUMENT(size_t, 3)};
    return add(call, link, content, ARGUMENT(const char *, 4));
}

// Returns a regular file's bytes, which the caller must free, or NULL if they can't be read.
static char *read_file(const char *path, size_t *size) {
    struct stat status;
    if (!path || stat(path, &status) || !S_ISREG(status.st_mode) || status.st_size > MOST_BYTES) {
        return NULL;
    }
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    char *bytes = fd < 0 ? NULL : malloc(*size = status.st_size);
    if (bytes && read(fd, bytes, *size) != status.st_size) {
        free(bytes);
        bytes = NULL;
    }
    if (fd >= 0) {
        close(fd);
    }
    return bytes;
}

uintptr_t add_file(const struct call *call, struct program *link) {
    size_t size = 0;
    const char *path = ARGUMENT(const char *, 2);
    char *bytes = read_file(path, &size);
    uintptr_t result = add(call, link, (struct field){FILE_DATA, bytes, size}, path);
    free(bytes);
    return result;
}

uintptr_t complete_link(const struct call *call, struct program *link) {
    if (link && link->state == COLLECTING) {
        add_text(&link->call, IS_LIVE, link->is_live ? "" : NULL);
    }
    return with_late_failure(link, compile(call, link));
}
