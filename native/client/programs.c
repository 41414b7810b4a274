#include "programs.h"

#include <pthread.h>
#include <stdlib.h>

enum { BUCKETS = 4093 };

static struct program *buckets[BUCKETS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

// Hold the lock across fork, or the child could inherit it locked by a thread that it lacks.
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

static struct program **place_of(const struct compiler *compiler, const void *handle) {
    struct program **place = &buckets[(uintptr_t)handle % BUCKETS];
    while (*place && ((*place)->handle != handle || (*place)->compiler != compiler)) {
        place = &(*place)->next;
    }
    return place;
}

struct program *add_program(const struct compiler *compiler, const void *handle) {
    remove_program(compiler, handle); // an unloaded library may have left a stale entry
    struct program *program = calloc(1, sizeof *program);
    if (program) {
        program->compiler = compiler;
        program->handle = handle;
        lock();
        *place_of(compiler, handle) = program;
        unlock();
    }
    return program;
}

struct program *find_program(const struct compiler *compiler, const void *handle) {
    lock();
    struct program *program = *place_of(compiler, handle);
    unlock();
    return program;
}

void remove_program(const struct compiler *compiler, const void *handle) {
    lock();
    struct program **place = place_of(compiler, handle), *program = *place;
    *place = program ? program->next : NULL;
    unlock();
    if (program) {
        free_fields(&program->call);
        free_fields(&program->answer);
        while (program->copies) {
            struct input_copy *copy = program->copies;
            program->copies = copy->next;
            free(copy);
        }
        free(program);
    }
}
