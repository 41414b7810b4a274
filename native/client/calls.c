// The entry point of client.so, the half of kcache's C library that is loaded at a process's first
// call to a compiler.
//
// The real library creates, fills and destroys each program as usual, but the compile itself goes
// to the proxy. If the proxy answers it, the getters read from that answer. If the program then
// calls a function that kcache does not know, the real library first does the compile that it
// skipped.

#include "common.h"

#include <string.h>

// Handles a getter such as nvrtcGetPTX, or with `is_size` its companion such as nvrtcGetPTXSize.
//
// An output's field holds the getter's status, the size that it reports as a uint64, and the bytes
// that it writes. The bytes may number one more or one fewer than that size, because releases
// differ in how they treat a log's final NUL.
static uintptr_t get(const struct call *call, struct program *program, char tag, bool is_size) {
    enum { HEAD = 1 + sizeof(uint64_t) };
    if (!is_answered(program) || !call->words[1]) {
        if (program && program->state == COLLECTING) {
            give_inputs(program); // the held-back inputs may add to the link's logs
        }
        return call_real(call);
    }
    struct field output = find_field(&program->answer, tag);
    // The answer lacks this output. NVRTC would not have made it either, but nvJitLink might have,
    // so only a link is redone by the real library.
    if (output.size < HEAD) {
        return strstr(call->hook->name, "nvJitLink") ? leave_to_real(call, program)
                                                     : call_real(call);
    }
    if (output.bytes[0] == SUCCESS && is_size) {
        memcpy(ARGUMENT(void *, 1), output.bytes + 1, sizeof(size_t));
    } else if (output.bytes[0] == SUCCESS) {
        memcpy(ARGUMENT(void *, 1), output.bytes + HEAD, output.size - HEAD);
    }
    return (unsigned char)output.bytes[0];
}

// Handles a function whose result does not depend on whether the real library has compiled.
static uintptr_t ask_real(const struct call *call, struct program *program) {
    (void)program;
    return call_real(call);
}

static const struct {
    const char *name;
    char tag;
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
    {"nvrtcGetPCHCreateStatus", ask_real}, // a compile that kcache answered has created no PCH
    {"nvrtcGetPCHHeapSizeRequired", ask_real},
    {"nvJitLinkAddData", add_data},
    {"nvJitLinkAddFile", add_file},
    {"nvJitLinkComplete", complete_link},
    {"nvvmCompileProgram", compile},
};

// Handles one intercepted call. The thunks of hook.so call this.
EXPORTED uintptr_t kcache_handle(const struct call *call) {
    if (is_suspended && strstr(call->hook->name, "nvJitLink")) { // nvJitLink is calling itself
        return pass_on(call);
    }
    struct program *program = find_program(call->hook->compiler, ARGUMENT(void *, 0));
    for (size_t i = 0; i < sizeof handlers / sizeof *handlers; i++) {
        if (is_named(call->hook, handlers[i].name, "")) {
            return handlers[i].handle(call, program);
        }
    }
    for (size_t i = 0; i < sizeof getters / sizeof *getters; i++) {
        bool is_size = is_named(call->hook, getters[i].name, "Size");
        if (is_size || is_named(call->hook, getters[i].name, "")) {
            return get(call, program, getters[i].tag, is_size);
        }
    }
    return leave_to_real(call, program);
}
