// What calls to NVRTC and to nvJitLink have in common: the way to the desk and to the real library.

#pragma once

#include "letters.h"
#include "programs.h"

#define ARGUMENT(type, number) ((type)call->words[number])

enum { SUCCESS = 0 };

typedef uintptr_t handler(const struct call *call, struct program *program); // which may be NULL

// Set while the real library runs, which may call itself, and while CuPy's drop-in has had its say.
extern __thread int stands_aside;

static inline bool is_success(uintptr_t result) { return (int)result == SUCCESS; }

static inline bool is_answered(const struct program *program) {
    return program && (program->state == ANSWERED || program->state == CAUGHT_UP);
}

uintptr_t call_real(const struct call *call);
struct fields ask(const struct call *call, struct fields *fields);
void add_texts(struct program *program, char letter, const char *const *texts, int count);
struct program *create(const struct call *call, uintptr_t *result);
void give_inputs(struct program *link);

handler destroy, compile, leave_to_real;
handler create_program, add_name_expression, compile_program, get_lowered_name;
handler create_link, add_data, add_file;
