#define _GNU_SOURCE
#include "real.h"

#include "desk.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

__thread int stands_aside;

EXPORTED void kcache_stand_aside(int change) { stands_aside += change; }

uintptr_t call_real(const struct call *call) {
    stands_aside++;
    uintptr_t result = pass_on(call);
    stands_aside--;
    return result;
}

// The desk tells from the two addresses which library was called, and by whom.
struct fields ask(const struct call *call, struct fields *fields) {
    const uintptr_t addresses[] = {(uintptr_t)call->hook->real, (uintptr_t)call->caller};
    size_t size = fields->size;
    char folder[PATH_MAX];
    int cancelling = 0;
    add_text(fields, FUNCTION, call->hook->name);
    add_field(fields, ADDRESSES, addresses, sizeof addresses);
    add_text(fields, FOLDER, getcwd(folder, sizeof folder));
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancelling);
    struct fields answer =
        fields->is_incomplete || stands_aside ? (struct fields){0} : ask_desk(fields);
    pthread_setcancelstate(cancelling, NULL);
    fields->size = size;
    return answer;
}

// Has the real library's compile counted. `why` is a function's name, or empty for a private one.
static void report(const struct call *call, struct fields *fields, const char *why) {
    add_text(fields, NOT_UNDERSTOOD, why);
    struct fields answer = ask(call, fields);
    free_fields(&answer);
    free_fields(fields);
}

// Has the real library do the compile that it was spared.
static void catch_up(struct program *program, const char *why) {
    size_t count = 0;
    for (struct field each = {0}; (each = next_field(&program->call, each)).bytes;) {
        count += each.letter == OPTION;
    }
    const char **options = (const char **)calloc(count + 1, sizeof *options);
    struct call postponed = program->postponed;
    postponed.words[1] = 0; // a link's takes no options, and does not look at these
    postponed.words[2] = (uintptr_t)options;
    for (struct field each = {0}; options && (each = next_field(&program->call, each)).bytes;) {
        if (each.letter == OPTION && postponed.words[1] < count) {
            options[postponed.words[1]++] = each.bytes;
        }
    }
    call_real(&postponed);
    free((void *)options);
    report(&postponed, &program->call, why);
    program->state = CAUGHT_UP;
}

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

void add_texts(struct program *program, char letter, const char *const *texts, int count) {
    for (int i = 0; i < count; i++) {
        if (texts && texts[i]) {
            add_text(&program->call, letter, texts[i]);
        } else {
            add_text(&program->call, NOT_UNDERSTOOD, "a null pointer");
        }
    }
}

struct program *create(const struct call *call, uintptr_t *result) {
    *result = call_real(call);
    return is_success(*result) ? add_program(call->hook->library, *ARGUMENT(void **, 0)) : NULL;
}

uintptr_t destroy(const struct call *call, struct program *program) {
    (void)program; // it takes the handle's address
    if (ARGUMENT(void **, 0)) {
        remove_program(call->hook->library, *ARGUMENT(void **, 0));
    }
    return call_real(call);
}

uintptr_t compile(const struct call *call, struct program *program) {
    if (!program || program->state != COLLECTING) { // it was made unseen, or is compiled again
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
    return (unsigned char)status.bytes[0];
}
