// Puts kcache's folder back on PYTHONPATH, in a Python that was started with that replaced, as by
// `PYTHONPATH=. python train.py`. Otherwise its frameworks would compile unseen.

#include "libc.h"

extern void Py_Initialize(void) __attribute__((weak)); // not NULL in a Python

static char *append(char *end, const char *text) {
    while ((*end = *text++)) {
        end++;
    }
    return end;
}

__attribute__((constructor)) static void restore_python_path(void) {
    const char *site = Py_Initialize && getenv ? getenv("KCACHE_RUN_SITE") : NULL;
    const char *path = site ? getenv("PYTHONPATH") : NULL;
    if (!site || (path && !strncmp(path, site, strlen(site)))) {
        return;
    }
    char *joined = malloc(strlen(site) + (path ? strlen(path) : 0) + 2);
    if (joined) {
        char *end = append(joined, site);
        if (path && *path) {
            append(append(end, ":"), path);
        }
        setenv("PYTHONPATH", joined, 1);
        free(joined);
    }
}
