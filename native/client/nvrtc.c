// The handlers for NVRTC's functions.

#include "common.h"

#include <string.h>

// Values of nvrtcResult.
enum { TOO_LATE_FOR_A_NAME_EXPRESSION = 8, NO_SUCH_NAME_EXPRESSION = 10 };

// Returns whether the proxy answered with a successful compile that no later one has replaced.
static bool has_succeeded(const struct program *program) {
    struct field status =
        is_answered(program) ? find_field(&program->answer, STATUS) : (struct field){0};
    return status.size && status.bytes[0] == SUCCESS;
}

uintptr_t create_program(const struct call *call, struct program *program) {
    uintptr_t result = 0;
    if ((program = create(call, &result))) {
        add_text(&program->call, SOURCE, ARGUMENT(const char *, 1));
        add_text(&program->call, NAME, ARGUMENT(const char *, 2));
        add_texts(program, HEADER, ARGUMENT(const char *const *, 4), ARGUMENT(int, 3));
        add_texts(program, HEADER_NAME, ARGUMENT(const char *const *, 5), ARGUMENT(int, 3));
    }
    return result;
}

uintptr_t add_name_expression(const struct call *call, struct program *program) {
    if (is_answered(program) && call->words[1]) {
        return TOO_LATE_FOR_A_NAME_EXPRESSION;
    }
    uintptr_t result = call_real(call);
    if (program && is_success(result)) {
        add_text(&program->call, EXPRESSION, ARGUMENT(const char *, 1));
    }
    return result;
}

// Returns whether the real library holds a non-empty output of the kind that `size_getter` reports.
static bool real_has(const struct call *call, const char *size_getter) {
    size_t size = 0;
    struct call get = {hook_named(call->hook->compiler, size_getter),
                       .words = {call->words[0], (uintptr_t)&size}};
    return get.hook && is_success(call_real(&get)) && size;
}

// Has the real library compile a program whose first compile the proxy answered.
//
// In NVRTC a second compile always replaces the log and the PTX, but replaces the other outputs
// only if it makes them too. So the answer goes on serving the outputs that were not replaced. The
// real library does not redo the first compile, because its headers may have changed since.
static uintptr_t compile_again(const struct call *call, struct program *program) {
    report(call, &(struct fields){0}, call->hook->name);
    uintptr_t result = call_real(call);
    program->state = RECOMPILED;
    hide_fields(&program->answer, LOG);
    hide_fields(&program->answer, PTX);
    if (is_success(result)) {
        hide_fields(&program->answer, STATUS);
    }
    if (real_has(call, "nvrtcGetCUBINSize")) {
        hide_fields(&program->answer, CUBIN);
    }
    if (real_has(call, "nvrtcGetLTOIRSize")) {
        hide_fields(&program->answer, LTO_IR);
    }
    return result;
}

uintptr_t compile_program(const struct call *call, struct program *program) {
    if (program && (program->state == ANSWERED || program->state == RECOMPILED)) {
        return compile_again(call, program);
    }
    if (program && program->state == COLLECTING) {
        add_texts(program, OPTION, ARGUMENT(const char *const *, 2), ARGUMENT(int, 1));
        add_text(&program->call, NOT_UNDERSTOOD, ARGUMENT(int, 1) < 0 ? call->hook->name : NULL);
    }
    return compile(call, program);
}

uintptr_t get_lowered_name(const struct call *call, struct program *program) {
    const char *expression = ARGUMENT(const char *, 1), **name = ARGUMENT(const char **, 2);
    if (!has_succeeded(program) || !expression || !name) {
        return call_real(call);
    }
    for (struct field each = {0}; (each = next_field(&program->answer, each)).bytes;) {
        size_t length = strlen(each.bytes);
        if (each.tag == LOWERED_NAME && !strcmp(each.bytes, expression) && length < each.size) {
            *name = each.bytes + length + 1;
            return SUCCESS;
        }
    }
    *name = NULL;
    return NO_SUCH_NAME_EXPRESSION;
}
