// hook.so, the half of kcache's C library that is preloaded into each process under `kcache run`.
//
// A shared library's start-up code calls __gmon_start__ if anything defines it. The hook defines
// it, and so learns that a compiler has been loaded before any of the compiler's own code runs. The
// hook then redirects the compiler's symbols, and the addresses that the loader has already bound,
// to its thunks. This intercepts linked calls, dlsym and ctypes alike, and overrides none of the
// process's other functions.

#include "elf.h"
#include "run_log.h"
#include "thunks.h"

// The state of the compiler that is being hooked. It needs no lock, because the loader runs
// start-up code under its own lock, one library at a time.
static const struct compiler *newest;
static uintptr_t trampolines[MOST_HOOKS], lowest_real, highest_real;

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

static bool is_compiler(const char *name) {
    return starts_with(name, "libnvrtc.so.") || starts_with(name, "libnvrtc.alt.so.") ||
           starts_with(name, "libnvJitLink.so.") || starts_with(name, "libnvvm.so.");
}

// Returns whether to intercept a symbol. Of NVVM, only the compile is intercepted. Of NVRTC and
// nvJitLink, every function is, unless it is known to take no program or link handle.
static bool needs_hook(const char *library, const char *name, const ElfW(Sym) * symbol) {
    if (symbol->st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) {
        return false;
    }
    if (starts_with(library, "libnvvm")) {
        return !strcmp(name, "nvvmCompileProgram");
    }
    return !(!strcmp(name, "nvrtcVersion") || !strcmp(name, "nvrtcGetErrorString") ||
             !strcmp(name, "nvrtcGetNumSupportedArchs") ||
             !strcmp(name, "nvrtcGetSupportedArchs") || !strcmp(name, "nvJitLinkVersion"));
}

static void release(struct compiler *compiler) {
    for (size_t n = 0; n < MOST_HOOKS; n++) {
        hooks[n].compiler = hooks[n].compiler == compiler ? NULL : hooks[n].compiler;
    }
    free(compiler);
}

// Frees the hooks of compilers that have been unloaded. The library that is `loading` may have been
// mapped at the address of one of them.
static void release_unloaded(const object *loading) {
    for (size_t n = 0; n < MOST_HOOKS; n++) {
        struct compiler *compiler = hooks[n].compiler;
        if (compiler && (!n || hooks[n - 1].compiler != compiler)) {
            object holder = object_at((uintptr_t)hooks[n].real);
            if (!holder.dlpi_phdr || holder.dlpi_addr != compiler->base ||
                holder.dlpi_addr == loading->dlpi_addr) {
                release(compiler);
            }
        }
    }
}

// Maps a hooked function of the newest compiler to its trampoline, and any other address to itself.
static uintptr_t trampoline_for(uintptr_t address) {
    for (size_t n = 0; address >= lowest_real && address <= highest_real && n < MOST_HOOKS; n++) {
        if (hooks[n].compiler == newest && (uintptr_t)hooks[n].real == address) {
            return trampolines[n];
        }
    }
    return address;
}

// Allocates a hook and a trampoline for a function. Calls are not redirected to them yet.
static bool add_hook(const object *library, struct hook hook) {
    size_t n = 0;
    while (n < MOST_HOOKS && hooks[n].compiler) {
        n++;
    }
    if (n == MOST_HOOKS || !(trampolines[n] = add_trampoline(library, (uintptr_t)thunk(n)))) {
        return false;
    }
    hooks[n] = hook;
    lowest_real = (uintptr_t)hook.real < lowest_real ? (uintptr_t)hook.real : lowest_real;
    highest_real = (uintptr_t)hook.real > highest_real ? (uintptr_t)hook.real : highest_real;
    return true;
}

// Redirects a compiler's functions to the thunks, and returns whether that worked. It hooks all of
// them or none, because kcache can't answer a compile unless it sees every call on that program.
static bool hook_compiler(const object *library) {
    ElfW(Sym) *symbols = NULL;
    const char *names = NULL;
    size_t count = dynamic_symbols(library, &symbols, &names);
    release_unloaded(library);
    struct compiler *compiler = malloc(sizeof *compiler + flatten_environment(environ, NULL));
    if (!compiler) {
        return false;
    }
    *compiler = (struct compiler){library->dlpi_addr, hooks, flag_lost_call, 0};
    compiler->environment_size = flatten_environment(environ, compiler->environment);
    newest = compiler, lowest_real = UINTPTR_MAX, highest_real = 0;
    for (ElfW(Sym) *symbol = symbols; symbol < symbols + count; symbol++) {
        struct hook hook = {(void *)(compiler->base + symbol->st_value), names + symbol->st_name,
                            compiler};
        if (needs_hook(linked_name(library), hook.name, symbol) && !add_hook(library, hook)) {
            release(compiler);
            return false;
        }
    }
    for (ElfW(Sym) *symbol = symbols; symbol < symbols + count; symbol++) {
        uintptr_t value = trampoline_for(compiler->base + symbol->st_value) - compiler->base;
        if (value != symbol->st_value) {
            overwrite(library, &symbol->st_value, value);
        }
    }
    rebind(trampoline_for);
    return true;
}

// Runs, as __gmon_start__, from each library's start-up code. The return address tells which
// library is starting.
static void library_is_starting(void) {
    if (dl_iterate_phdr) {
        object library = object_at((uintptr_t)__builtin_return_address(0));
        note_library(library.dlpi_name);
        if (is_compiler(linked_name(&library)) && !hook_compiler(&library)) {
            flag_lost_call();
        }
    }
}

EXPORTED extern void __gmon_start__(void) __attribute__((weak, alias("library_is_starting")));

// A program that is built for gprof may export its own __gmon_start__. The hook then sees no
// library being loaded, so report that compiles may be missed.
__attribute__((constructor)) static void check_that_loads_are_seen(void) {
    if (getenv && __gmon_start__ != library_is_starting) {
        flag_lost_call();
    }
}

// Hands a program that may be nvcc, gcc or g++ to client.so, which ends the process if it serves
// the call. Returns whether the call has been counted.
static bool offer_command(char **words) {
    const char *program = getenv("KCACHE_RUN_COMMANDS");
    // nvcc and gcc set the other two for the programs that they run, which are part of their call.
    if (!program || !words || !*words || getenv("_THERE_") || getenv("COLLECT_GCC")) {
        return false;
    }
    const char *name = *words;
    for (const char *at = name; *at; at++) {
        name = *at == '/' ? at + 1 : name;
    }
    bool (*serve)(char **, const char *, void (*)(void)) =
        strstr(name, "cc") || strstr(name, "++") ? client_function("kcache_command") : NULL;
    return serve && serve(words, program, flag_lost_call);
}

// The program itself may be a compiler. If it is not served, an audit counts it.
__attribute__((constructor)) static void program_is_starting(int count, char **words) {
    (void)count;
    // Only glibc passes the arguments to a constructor.
    if (getenv && !(gnu_get_libc_version && offer_command(words))) {
        note_program();
    }
}
