// The half of the native client that is loaded at a process's first call to a compiler.
//
// The real library gets every call but the compile itself. If the proxy answers that, the getters
// read from its answer. Anything that is not understood has the real library catch up first.

#include "real.h"

#include <string.h>

// An output's field is the getter's status, the size that it reports as a uint64, and the bytes
// that it writes. Those may be one more or one fewer, since releases differ over a log's NUL.
static uintptr_t get(const struct call *call, struct program *program, char tag, bool is_size) {
    enum { HEAD = 1 + sizeof(uint64_t) };
    if (!is_answered(program) || !call->words[1]) {
        if (program && program->state == COLLECTING) {
            give_inputs(program); // which may have had something to say
        }
        return call_real(call);
    }
    struct field output = find_field(&program->answer, tag);
    if (output.size < HEAD) { // NVRTC has none of that kind either way, but a linker might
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

// For a function whose answer is the same whether or not the real library has compiled.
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
    {"nvrtcGetPCHCreateStatus", ask_real}, // an answered compile has made no header
    {"nvrtcGetPCHHeapSizeRequired", ask_real},
    {"nvJitLinkAddData", add_data},
    {"nvJitLinkAddFile", add_file},
    {"nvJitLinkComplete", complete_link},
    {"nvvmCompileProgram", compile},
};

EXPORTED uintptr_t kcache_handle(const struct call *call) {
    if (is_suspended && strstr(call->hook->name, "nvJitLink")) { // it is calling itself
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
