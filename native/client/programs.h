// The state of each NVRTC program and each nvJitLink link, looked up by the real library's handle.

#pragma once

#include "../hook.h"
#include "fields.h"

enum state {
    COLLECTING, // not compiled yet; its inputs are being recorded in `call`
    ANSWERED,   // the proxy answered the compile, and the real library has not run it
    CAUGHT_UP,  // the real library ran it later for an unknown call; getters still use `answer`
    RECOMPILED, // the real library ran a second compile; `answer` has the outputs not replaced
    LEFT,       // the real library handles every call from now on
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
    struct call postponed; // the compile call that the proxy answered, in case it must be run
    struct program *next;

    // The remaining members are for links only. The first three are byte offsets into `call`.
    size_t inputs_start;
    size_t given_end;          // the real library has received the inputs before this offset
    size_t chained_end;        // `chain` covers the inputs before this offset
    struct input_copy *copies; // of held-back inputs that were later given to the real library
    char chain[65];            // the proxy's digest of the inputs that it has accepted
    bool holds_back;           // some inputs have not been given to the real library yet
    bool is_live;              // the real library has compiled PTX, so no more inputs are held back
    int late_failure;          // the error that a held-back input caused, until it is reported
};

// Starts tracking a handle. Returns NULL if out of memory.
struct program *add_program(const struct compiler *compiler, const void *handle);
struct program *find_program(const struct compiler *compiler, const void *handle);
void remove_program(const struct compiler *compiler, const void *handle);
