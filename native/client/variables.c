#define _GNU_SOURCE
#include "variables.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_VARIABLES = 8192 };

static char **first_variables;

static void read_first_variables(void) {
    FILE *file = fopen("/proc/self/environ", "re");
    char **variables = (char **)calloc(MOST_VARIABLES + 1, sizeof *variables);
    for (size_t count = 0, size = 0; file && variables && count < MOST_VARIABLES; count++) {
        if (getdelim(&variables[count], &size, '\0', file) < 0) {
            free(variables[count]);
            variables[count] = NULL;
            break;
        }
        size = 0;
    }
    if (file) {
        (void)fclose(file);
    }
    first_variables = variables;
}

char **variables(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (getenv("KCACHE_RUN_SPAWN")) {
        return environ;
    }
    pthread_once(&once, read_first_variables);
    return first_variables;
}

const char *value_of(const char *start) {
    for (char **each = variables(); each && *each; each++) {
        if (!strncmp(*each, start, strlen(start))) {
            return *each + strlen(start);
        }
    }
    return NULL;
}
