// What is known of each NVRTC program and each link. The handles are the real library's own.

#pragma once

#include "../hook.h"
#include "fields.h"

enum state {
    COLLECTING, // the real library has had every call so far
    ANSWERED,   // it has not had the compile, and `answer` stands in for its result
    LEFT,       // to the real library, for good
};

struct program {
    const void *library, *handle;
    enum state state;
    struct fields call, answer;
    struct call postponed; // the compile that was answered
    struct program *next;
};

struct program *add_program(const void *library, const void *handle); // NULL if out of memory
struct program *find_program(const void *library, const void *handle);
void remove_program(const void *library, const void *handle);
