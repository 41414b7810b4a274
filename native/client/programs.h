// What is known of each NVRTC program and each link. The handles are the real library's own.

#pragma once

#include "../hook.h"
#include "fields.h"

enum state {
    COLLECTING, // it has not been compiled yet
    ANSWERED,   // the real library has not had the compile, and `answer` stands in for its result
    CAUGHT_UP,  // it has had it since, for an unknown call; `answer` still serves the known ones
    RECOMPILED, // it has had a second compile instead; `answer` has what that one did not replace
    LEFT,       // to the real library, for good
};

// A copy of a link's input. nvJitLink keeps pointers into it until the link is destroyed.
struct input_copy {
    struct input_copy *next;
    _Alignas(16) char bytes[];
};

struct program {
    const struct compiler *compiler;
    const void *handle;
    enum state state;
    struct fields call, answer;
    struct call postponed; // the compile that was answered
    struct program *next;

    // The rest is for links. The three offsets are into `call`.
    size_t inputs_start;
    size_t given_end;          // the real library has had the inputs before it
    size_t chained_end;        // `chain` stands for the inputs before it
    struct input_copy *copies; // of the held-back inputs that the real library has had
    char chain[65];
    bool holds_back;  // some inputs, which the real library has yet to get
    bool is_live;     // the real library has compiled PTX, so holding back is over
    int late_failure; // the real library's status for an input that was held back
};

// NULL if out of memory.
struct program *add_program(const struct compiler *compiler, const void *handle);
struct program *find_program(const struct compiler *compiler, const void *handle);
void remove_program(const struct compiler *compiler, const void *handle);
