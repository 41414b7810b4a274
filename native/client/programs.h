// What is known of each NVRTC program and each link. The handles are the real library's own.

#pragma once

#include "../hook.h"
#include "fields.h"

enum state {
    COLLECTING, // it has not been compiled yet
    ANSWERED,   // the real library has not had the compile, and `answer` stands in for its result
    CAUGHT_UP,  // it has had it since, for an unknown call; `answer` still serves the known ones
    LEFT,       // to the real library, for good
};

struct program {
    const void *library, *handle;
    enum state state;
    struct fields call, answer;
    struct call postponed; // the compile that was answered
    size_t inputs_added;   // of a link, so far
    size_t inputs_given;   // to the real library: the first so many
    const struct hook *add_data, *add_file;
    struct program *next;
};

struct program *add_program(const void *library, const void *handle); // NULL if out of memory
struct program *find_program(const void *library, const void *handle);
void remove_program(const void *library, const void *handle);
