#define _GNU_SOURCE
#include "common.h"

#include "proxy.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

__thread int is_suspended;

// Suspends interception on this thread with 1, and resumes it with -1. The CuPy drop-in calls this.
EXPORTED void kcache_suspend(int change) { is_suspended += change; }

uintptr_t call_real(const struct call *call) {
    is_suspended++;
    uintptr_t result = pass_on(call);
    is_suspended--;
    return result;
}

// nvJitLink also exports its functions under versioned names, such as __nvJitLinkCreate_12_0.
bool is_named(const struct hook *hook, const char *name, const char *ending) {
    bool has_version = !strncmp(hook->name, "__nvJitLink", strlen("__nvJitLink"));
    const char *given = hook->name + (has_version ? 2 : 0);
    if (strncmp(given, name, strlen(name)) != 0 ||
        strncmp(given + strlen(name), ending, strlen(ending)) != 0) {
        return false;
    }
    given += strlen(name) + strlen(ending);
    return !given[has_version ? strspn(given, "_0123456789") : 0];
}

const struct hook *hook_named(const struct compiler *compiler, const char *name) {
    for (const struct hook *hook = compiler->hooks; hook < compiler->hooks + MOST_HOOKS; hook++) {
        if (hook->compiler == compiler && is_named(hook, name, "")) {
            return hook;
        }
    }
    return NULL;
}

void add_environment(struct fields *fields) {
    char *copy = malloc(flatten_environment(environ, NULL) + 1);
    if (copy) {
        add_field(fields, ENVIRONMENT, copy, flatten_environment(environ, copy));
    }
    fields->is_incomplete = fields->is_incomplete || !copy;
    free(copy);
}

// When client.so was loaded. With this time, the proxy can tell this process from an earlier one
// with the same id, and from the program that it ran before an exec.
static struct timespec loaded_at;

__attribute__((constructor)) static void note_start(void) {
    clock_gettime(CLOCK_MONOTONIC, &loaded_at);
}

// The proxy looks up the two addresses to learn which compiler was called, and from which library.
struct fields ask(const struct call *call, struct fields *fields) {
    const uintptr_t addresses[] = {(uintptr_t)call->hook->real, (uintptr_t)call->caller};
    const struct compiler *compiler = call->hook->compiler;
    size_t size = fields->size;
    char folder[PATH_MAX];
    int cancelling = 0;
    add_text(fields, FUNCTION, call->hook->name);
    add_field(fields, ADDRESSES, addresses, sizeof addresses);
    add_text(fields, FOLDER, getcwd(folder, sizeof folder));
    add_field(fields, PROCESS, &loaded_at, sizeof loaded_at);
    add_field(fields, ENVIRONMENT, compiler->environment, compiler->environment_size);
    add_environment(fields);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancelling);
    struct fields answer =
        fields->is_incomplete || is_suspended ? (struct fields){0} : ask_proxy(fields, getpid());
    if (!answer.size && !is_suspended) {
        compiler->flag_lost_call();
    }
    pthread_setcancelstate(cancelling, NULL);
    fields->size = size;
    return answer;
}

void report(const struct call *call, struct fields *fields, const char *why) {
    add_text(fields, NOT_UNDERSTOOD, why);
    struct fields answer = ask(call, fields);
    free_fields(&answer);
    free_fields(fields);
}

// Has the real library run a compile that the proxy answered, and reports the hit as no saving.
static void catch_up(struct program *program, const char *why) {
    size_t count = 0;
    for (struct field each = {0}; (each = next_field(&program->call, each)).bytes;) {
        count += each.tag == OPTION;
    }
    const char **options = (const char **)calloc(count + 1, sizeof *options);
    struct call postponed = program->postponed;
    postponed.words[1] = 0; // nvJitLinkComplete takes no options, and ignores these two words
    postponed.words[2] = (uintptr_t)options;
    for (struct field each = {0}; options && (each = next_field(&program->call, each)).bytes;) {
        if (each.tag == OPTION && postponed.words[1] < count) {
            options[postponed.words[1]++] = each.bytes;
        }
    }
    call_real(&postponed);
    free((void *)options);
    add_text(&program->call, SECONDS_LOST, find_field(&program->answer, SECONDS_SAVED).bytes);
    report(&postponed, &program->call, why);
    // A link is redone from copies of its inputs, so the real library now has the same outputs. A
    // compile may have read headers that have changed, so its getters keep using the answer.
    program->state = program->inputs_start ? LEFT : CAUGHT_UP;
}

// Forwards a call that kcache can't answer, after bringing the real library up to date. If the
// program is not compiled yet, the call also makes its compile uncacheable.
uintptr_t leave_to_real(const struct call *call, struct program *program) {
    if (program) {
        give_inputs(program);
    }
    if (program && program->state == ANSWERED) {
        catch_up(program, call->hook->name);
    } else if (program && program->state == COLLECTING) {
        add_text(&program->call, NOT_UNDERSTOOD, call->hook->name);
    }
    return call_real(call);
}

void add_texts(struct program *program, char tag, const char *const *texts, int count) {
    for (int i = 0; i < count; i++) {
        if (texts && texts[i]) {
            add_text(&program->call, tag, texts[i]);
        } else {
            add_text(&program->call, NOT_UNDERSTOOD, "a null pointer");
        }
    }
}

struct program *create(const struct call *call, uintptr_t *result) {
    *result = call_real(call);
    return is_success(*result) ? add_program(call->hook->compiler, *ARGUMENT(void **, 0)) : NULL;
}

uintptr_t destroy(const struct call *call, struct program *program) {
    (void)program; // of no use here, because the argument is the handle's address
    if (ARGUMENT(void **, 0)) {
        remove_program(call->hook->compiler, *ARGUMENT(void **, 0));
    }
    return call_real(call);
}

// Prints what the compiler wrote to this stream when the entry was built.
static void repeat(struct field written, FILE *stream) {
    if (written.size) {
        (void)fwrite(written.bytes, 1, written.size, stream);
    }
}

// Asks the proxy for the result of a compile or a link. If it gives none, the real library runs.
uintptr_t compile(const struct call *call, struct program *program) {
    // kcache did not see this program being created, or the program has been compiled before.
    if (!program || program->state != COLLECTING) {
        report(call, &(struct fields){0}, program ? call->hook->name : "");
        uintptr_t result = leave_to_real(call, program);
        if (program) {
            program->state = LEFT;
        }
        return result;
    }
    program->answer = ask(call, &program->call);
    struct field status = find_field(&program->answer, STATUS);
    if (status.size != 1) {
        give_inputs(program);
        program->state = LEFT;
        free_fields(&program->call);
        return call_real(call);
    }
    program->state = ANSWERED;
    program->postponed = *call;
    repeat(find_field(&program->answer, STDOUT), stdout);
    repeat(find_field(&program->answer, STDERR), stderr);
    return (unsigned char)status.bytes[0];
}
