// The half of the native client that is loaded at a process's first call to a compiler.
//
// The real library gets every call but the compile itself. If the desk answers that, the getters
// read from its answer. Anything that is not understood has the real library catch up first.

#include "real.h"

#include <string.h>

// An output's field is the getter's status, and then its bytes.
static uintptr_t get(const struct call *call, struct program *program, char letter, bool is_size) {
    bool is_link = strstr(call->hook->name, "nvJitLink");
    if (!is_answered(program) || !call->words[1]) {
        if (program && program->state == COLLECTING) {
            give_inputs(program); // which may have had something to say
        }
        return call_real(call);
    }
    struct field output = find_field(&program->answer, letter);
    if (!output.size) { // NVRTC has none of that kind either way, but a linker might
        return is_link ? leave_to_real(call, program) : call_real(call);
    }
    if (output.bytes[0] == SUCCESS && is_size) {
        *ARGUMENT(size_t *, 1) = output.size - 1;
    } else if (output.bytes[0] == SUCCESS) {
        // nvJitLink gives an empty log the size 0, and writes its NUL all the same.
        bool is_empty_log = is_link && output.size == 1 && (letter == LOG || letter == ERROR_LOG);
        memcpy(ARGUMENT(void *, 1), output.bytes + 1, is_empty_log ? 1 : output.size - 1);
    }
    return (unsigned char)output.bytes[0];
}

// nvJitLink's functions also come with a version, as in __nvJitLinkCreate_12_0.
static bool is_named(const struct call *call, const char *name, const char *ending) {
    bool has_version = !strncmp(call->hook->name, "__nvJitLink", strlen("__nvJitLink"));
    const char *given = call->hook->name + (has_version ? 2 : 0);
    if (strncmp(given, name, strlen(name)) != 0 ||
        strncmp(given + strlen(name), ending, strlen(ending)) != 0) {
        return false;
    }
    given += strlen(name) + strlen(ending);
    return !given[has_version ? strspn(given, "_0123456789") : 0];
}

static const struct {
    const char *name;
    char letter;
} getters[] = {
    {"nvrtcGetProgramLog", LOG},
    {"nvrtcGetPTX", PTX},
    {"nvrtcGetCUBIN", CUBIN},
    {"nvrtcGetLTOIR", LTO_IR},
    {"nvrtcGetNVVM", LTO_IR},
    {"nvrtcGetOptiXIR", NEVER_ANSWERED},
    {"nvrtcGetTileIR", NEVER_ANSWERED},
    {"nvJitLinkGetLinkedCubin", CUBIN},
    {"nvJitLinkGetLinkedPtx", PTX},
    {"nvJitLinkGetInfoLog", LOG},
    {"nvJitLinkGetErrorLog", ERROR_LOG},
};

static const struct {
    const char *name;
    handler *handle;
} handlers[] = {
    {"nvrtcCreateProgram", create_program},
    {"nvrtcDestroyProgram", destroy},
    {"nvJitLinkCreate", create_link},
    {"nvJitLinkDestroy", destroy},
    {"nvrtcAddNameExpression", add_name_expression},
    {"nvrtcCompileProgram", compile_program},
    {"nvrtcGetLoweredName", get_lowered_name},
    {"nvJitLinkAddData", add_data},
    {"nvJitLinkAddFile", add_file},
    {"nvJitLinkComplete", compile},
    {"nvvmCompileProgram", compile},
};

EXPORTED uintptr_t kcache_handle(const struct call *call) {
    if (stands_aside && strstr(call->hook->name, "nvJitLink")) { // it is calling itself
        return pass_on(call);
    }
    struct program *program = find_program(call->hook->library, ARGUMENT(void *, 0));
    for (size_t i = 0; i < sizeof handlers / sizeof *handlers; i++) {
        if (is_named(call, handlers[i].name, "")) {
            return handlers[i].handle(call, program);
        }
    }
    for (size_t i = 0; i < sizeof getters / sizeof *getters; i++) {
        bool is_size = is_named(call, getters[i].name, "Size");
        if (is_size || is_named(call, getters[i].name, "")) {
            return get(call, program, getters[i].letter, is_size);
        }
    }
    return leave_to_real(call, program);
}
