// The calls that only NVRTC has.

#include "real.h"

#include <string.h>

enum { NO_SUCH_NAME_EXPRESSION = 10 };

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
    if (!program || program->state != COLLECTING) {
        return leave_to_real(call, program);
    }
    uintptr_t result = call_real(call);
    if (is_success(result)) {
        add_text(&program->call, EXPRESSION, ARGUMENT(const char *, 1));
    }
    return result;
}

uintptr_t compile_program(const struct call *call, struct program *program) {
    if (program && program->state == COLLECTING) {
        add_texts(program, OPTION, ARGUMENT(const char *const *, 2), ARGUMENT(int, 1));
        add_text(&program->call, NOT_UNDERSTOOD, ARGUMENT(int, 1) < 0 ? call->hook->name : NULL);
    }
    return compile(call, program);
}

uintptr_t get_lowered_name(const struct call *call, struct program *program) {
    const char *expression = ARGUMENT(const char *, 1), **name = ARGUMENT(const char **, 2);
    if (!is_answered(program) || !expression || !name ||
        find_field(&program->answer, STATUS).bytes[0] != SUCCESS) {
        return call_real(call);
    }
    for (struct field each = {0}; (each = next_field(&program->answer, each)).bytes;) {
        size_t length = strlen(each.bytes);
        if (each.letter == LOWERED_NAME && !strcmp(each.bytes, expression) && length < each.size) {
            *name = each.bytes + length + 1;
            return SUCCESS;
        }
    }
    return NO_SUCH_NAME_EXPRESSION;
}
