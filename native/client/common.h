// What the handlers for NVRTC and nvJitLink share: asking the proxy, and calling the real library.

#pragma once

#include "programs.h"
#include "tags.h"

#define ARGUMENT(type, number) ((type)call->words[number])

enum { SUCCESS = 0 };

// Handles one intercepted function. `program` is NULL if the first argument is no known handle.
typedef uintptr_t handler(const struct call *call, struct program *program);

// Nonzero while this thread's calls must not go to the proxy. That is while the real library runs,
// since it may call its own functions, and while the CuPy drop-in passes on a compile that it has
// already dealt with.
extern __thread int is_suspended;

static inline bool is_success(uintptr_t result) { return (int)result == SUCCESS; }

static inline bool is_answered(const struct program *program) {
    return program && program->state != COLLECTING && program->state != LEFT;
}

// Returns whether the hooked function's name is `name` followed by `ending`, ignoring nvJitLink's
// version decoration.
bool is_named(const struct hook *hook, const char *name, const char *ending);

// Returns the hook of the compiler's function with this name, or NULL if there is none.
const struct hook *hook_named(const struct compiler *compiler, const char *name);

// Forwards the call to the real library, with interception suspended.
uintptr_t call_real(const struct call *call);

// Sends `fields` to the proxy along with a description of the call and the process, and returns the
// answer. The answer is empty if interception is suspended or the proxy could not be asked.
struct fields ask(const struct call *call, struct fields *fields);

// Tells the proxy to count a compile that the real library does, and frees `fields`. `why` is the
// name of the function that caused it, or empty for a program from a private entry point.
void report(const struct call *call, struct fields *fields, const char *why);

// Records an array of strings in the program's call. A null pointer makes the call uncacheable.
void add_texts(struct program *program, char tag, const char *const *texts, int count);

// Has the real library create a program or a link, and starts tracking it. Returns NULL on failure.
struct program *create(const struct call *call, uintptr_t *result);

// Adds the current environment as one field.
void add_environment(struct fields *fields);

// Gives the real library the inputs that were held back.
void give_inputs(struct program *link);

// Returns `result`, or if that is a success, the unreported error of a held-back input. The call
// that added such an input has already returned success, so a later call must report the error.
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
