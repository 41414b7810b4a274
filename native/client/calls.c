// The half of the native client that is loaded at a process's first call to a compiler.
//
// The real library gets every call but the compile itself. If the desk answers that, the getters
// read from its answer. Anything that is not understood has the real library catch up first.

#define _GNU_SOURCE
#include "desk.h"
#include "programs.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARGUMENT(type, number) ((type)call->words[number])

enum { SUCCESS = 0, NO_SUCH_NAME_EXPRESSION = 10 };

// Set while the real library runs, which may call itself, and while CuPy's drop-in has had its say.
static __thread int stands_aside;

EXPORTED void kcache_stand_aside(int change) { stands_aside += change; }

static uintptr_t call_real(const struct call *call) {
    stands_aside++;
    uintptr_t result = pass_on(call);
    stands_aside--;
    return result;
}

static bool is_success(uintptr_t result) { return (int)result == SUCCESS; }

// The desk tells from the two addresses which library was called, and by whom.
static struct fields ask(const struct call *call, struct fields *fields) {
    const void *addresses[] = {call->hook->real, call->caller};
    char folder[PATH_MAX];
    int cancelling = 0;
    add_text(fields, 'f', call->hook->name);
    add_field(fields, 'a', addresses, sizeof addresses);
    add_text(fields, 'c', getcwd(folder, sizeof folder));
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancelling);
    struct fields answer = fields->is_incomplete ? (struct fields){0} : ask_desk(fields);
    pthread_setcancelstate(cancelling, NULL);
    return answer;
}

// Has a compile counted that the real library is about to do. `why` is a function's name, or empty.
static void report(const struct call *call, struct program *program, const char *why) {
    struct fields nothing = {0}, *fields = program ? &program->call : &nothing;
    if (!stands_aside) {
        add_text(fields, 'y', why);
        struct fields answer = ask(call, fields);
        free_fields(&answer);
    }
    free_fields(fields);
}

// Has the real library do the compile that was answered. Names that were handed out stay valid.
static void catch_up(struct program *program, const char *why) {
    size_t count = 0;
    const char **options = malloc((program->call.size / 6 + 1) * sizeof *options);
    struct call compile = program->postponed;
    for (struct field each = {0}; options && (each = next_field(&program->call, each)).bytes;) {
        options[count] = each.bytes;
        count += each.letter == 'o';
    }
    compile.words[1] = count;
    compile.words[2] = (uintptr_t)options;
    call_real(&compile);
    free((void *)options);
    report(&compile, program, why);
    program->state = LEFT;
}

static uintptr_t leave_to_real(const struct call *call, struct program *program) {
    if (program && program->state == ANSWERED) {
        catch_up(program, call->hook->name);
    } else if (program && program->state == COLLECTING) {
        add_text(&program->call, 'y', call->hook->name);
    }
    return call_real(call);
}

static void add_texts(struct program *program, char letter, const char *const *texts, int count) {
    for (int i = 0; i < count; i++) {
        if (texts && texts[i]) {
            add_text(&program->call, letter, texts[i]);
        } else {
            add_text(&program->call, 'y', "a null pointer");
        }
    }
}

static struct program *create(const struct call *call, uintptr_t *result) {
    *result = call_real(call);
    return is_success(*result) ? add_program(call->hook->library, *ARGUMENT(void **, 0)) : NULL;
}

static uintptr_t create_program(const struct call *call, struct program *program) {
    uintptr_t result = 0;
    if ((program = create(call, &result))) {
        add_text(&program->call, 's', ARGUMENT(const char *, 1));
        add_text(&program->call, 'n', ARGUMENT(const char *, 2));
        add_texts(program, 'h', ARGUMENT(const char *const *, 4), ARGUMENT(int, 3));
        add_texts(program, 'i', ARGUMENT(const char *const *, 5), ARGUMENT(int, 3));
    }
    return result;
}

static uintptr_t create_link(const struct call *call, struct program *program) {
    uintptr_t result = 0;
    if ((program = create(call, &result))) {
        add_texts(program, 'o', ARGUMENT(const char *const *, 2), ARGUMENT(int, 1));
    }
    return result;
}

static uintptr_t destroy(const struct call *call, struct program *program) {
    (void)program; // it takes the handle's address
    if (ARGUMENT(void **, 0)) {
        remove_program(call->hook->library, *ARGUMENT(void **, 0));
    }
    return call_real(call);
}

// Whether the real library has taken what is being added, so that it can be noted.
static bool add(const struct call *call, struct program *program, uintptr_t *result) {
    if (!program || program->state != COLLECTING) {
        *result = leave_to_real(call, program);
        return false;
    }
    if (!is_success(*result = call_real(call))) {
        add_text(&program->call, 'y', call->hook->name);
    }
    return is_success(*result);
}

static uintptr_t add_name_expression(const struct call *call, struct program *program) {
    uintptr_t result = 0;
    if (add(call, program, &result)) {
        add_text(&program->call, 'e', ARGUMENT(const char *, 1));
    }
    return result;
}

static uintptr_t add_data(const struct call *call, struct program *program) {
    uintptr_t result = 0;
    if (add(call, program, &result)) {
        add_field(&program->call, 'k', &(int){ARGUMENT(int, 1)}, sizeof(int));
        add_field(&program->call, 'd', ARGUMENT(const void *, 2), ARGUMENT(size_t, 3));
        add_text(&program->call, 'n', ARGUMENT(const char *, 4));
    }
    return result;
}

// The desk reads the file later, and goes by its stamp to tell that it is still the same.
static uintptr_t add_file(const struct call *call, struct program *program) {
    uintptr_t result = 0;
    struct stat status = {0};
    if (add(call, program, &result)) {
        (void)stat(ARGUMENT(const char *, 2), &status);
        uint64_t stamp[] = {status.st_ino, status.st_size,
                            status.st_ctim.tv_sec * UINT64_C(1000000000) + status.st_ctim.tv_nsec};
        add_field(&program->call, 'k', &(int){ARGUMENT(int, 1)}, sizeof(int));
        add_field(&program->call, 't', stamp, sizeof stamp);
        add_text(&program->call, 'n', ARGUMENT(const char *, 2));
    }
    return result;
}

static uintptr_t compile(const struct call *call, struct program *program) {
    if (!program || program->state != COLLECTING) { // it was made unseen, or is compiled again
        if (program && program->state == ANSWERED) {
            catch_up(program, call->hook->name);
        }
        report(call, NULL, program ? call->hook->name : "");
        return call_real(call);
    }
    program->answer = stands_aside ? program->answer : ask(call, &program->call);
    struct field status = find_field(&program->answer, 'S');
    if (status.size != 1) {
        program->state = LEFT;
        free_fields(&program->call);
        return call_real(call);
    }
    program->state = ANSWERED;
    program->postponed = *call;
    return (unsigned char)status.bytes[0];
}

static uintptr_t compile_program(const struct call *call, struct program *program) {
    if (program && program->state == COLLECTING) {
        add_texts(program, 'o', ARGUMENT(const char *const *, 2), ARGUMENT(int, 1));
        add_text(&program->call, 'y', ARGUMENT(int, 1) < 0 ? call->hook->name : NULL);
    }
    return compile(call, program);
}

static uintptr_t get_lowered_name(const struct call *call, struct program *program) {
    const char *expression = ARGUMENT(const char *, 1), **name = ARGUMENT(const char **, 2);
    if (!program || program->state != ANSWERED || !expression || !name ||
        find_field(&program->answer, 'S').bytes[0] != SUCCESS) {
        return call_real(call);
    }
    for (struct field each = {0}; (each = next_field(&program->answer, each)).bytes;) {
        if (each.letter == 'E' && !strcmp(each.bytes, expression) &&
            strlen(each.bytes) < each.size) {
            *name = each.bytes + strlen(each.bytes) + 1;
            return SUCCESS;
        }
    }
    return NO_SUCH_NAME_EXPRESSION;
}

// An output's field is the getter's status, and then its bytes.
static uintptr_t get(const struct call *call, struct program *program, char letter, bool is_size) {
    if (!program || program->state != ANSWERED || !call->words[1]) {
        return call_real(call);
    }
    struct field output = find_field(&program->answer, letter);
    if (!output.size) { // NVRTC has none of that kind either way, but a linker might
        bool is_link = strstr(call->hook->name, "nvJitLink");
        return is_link ? leave_to_real(call, program) : call_real(call);
    }
    if (output.bytes[0] == SUCCESS && is_size) {
        *ARGUMENT(size_t *, 1) = output.size - 1;
    } else if (output.bytes[0] == SUCCESS) {
        memcpy(ARGUMENT(void *, 1), output.bytes + 1, output.size - 1);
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
    {"nvrtcGetProgramLog", 'L'},    {"nvrtcGetPTX", 'P'},
    {"nvrtcGetCUBIN", 'C'},         {"nvrtcGetLTOIR", 'I'},
    {"nvrtcGetNVVM", 'I'},          {"nvrtcGetOptiXIR", '-'},
    {"nvrtcGetTileIR", '-'},        {"nvJitLinkGetLinkedCubin", 'C'},
    {"nvJitLinkGetLinkedPtx", 'P'}, {"nvJitLinkGetInfoLog", 'L'},
    {"nvJitLinkGetErrorLog", 'R'},
};

static const struct {
    const char *name;
    uintptr_t (*handle)(const struct call *, struct program *);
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
