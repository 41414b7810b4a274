// What calls to NVRTC and to nvJitLink have in common: the way to the proxy and to the real
// library.

#pragma once

#include "programs.h"
#include "tags.h"

#define ARGUMENT(type, number) ((type)call->words[number])

enum { SUCCESS = 0 };

typedef uintptr_t handler(const struct call *call, struct program *program); // which may be NULL

// Set while the real library runs, which may call itself, and while CuPy's drop-in has had its say.
extern __thread int is_suspended;

static inline bool is_success(uintptr_t result) { return (int)result == SUCCESS; }

static inline bool is_answered(const struct program *program) {
    return program && program->state != COLLECTING && program->state != LEFT;
}

// Whether the function is `name` and then `ending`, with or without nvJitLink's version.
bool is_named(const struct hook *hook, const char *name, const char *ending);

// The hook of another function of the same compiler, or NULL if it has none of that name.
const struct hook *hook_named(const struct compiler *compiler, const char *name);

uintptr_t call_real(const struct call *call);
struct fields ask(const struct call *call, struct fields *fields);

// Has the real library's compile counted. `why` is a function's name, or empty for a private one.
void report(const struct call *call, struct fields *fields, const char *why);

void add_texts(struct program *program, char tag, const char *const *texts, int count);
struct program *create(const struct call *call, uintptr_t *result);
void add_environment(struct fields *fields);

// Gives the real library the inputs that were held back.
void give_inputs(struct program *link);

// An input that was held back can only fail later, so the next call of its link reports that.
static inline uintptr_t with_late_failure(struct program *link, uintptr_t result) {
    int failure = link ? link->late_failure : SUCCESS;
    if (failure) {
        link->late_failure = SUCCESS;
    }
    return failure && is_success(result) ? (uintptr_t)failure : result;
}

handler destroy, compile, leave_to_real;
handler create_program, add_name_expression, compile_program, get_lowered_name;
handler create_link, add_data, add_file, complete_link;
