// Serves a call of nvcc, gcc or g++ from inside that program, before its `main` runs.
// kcache/clients/commands/handler.py is the other end.

#define _GNU_SOURCE
#include "common.h"
#include "proxy.h"
#include "traced_run.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_OUTPUTS = 2 };

// Returns whether this program is one of the compilers, and not a wrapper under such a name.
static bool is_a_compiler(void) {
    char path[PATH_MAX] = "";
    return readlink("/proc/self/exe", path, sizeof path - 1) > 0 &&
           !fnmatch("*/@(nvcc|?(*([!/])-)@(gcc|g++|cc|c++)?(-+([0-9.])))", path, FNM_EXTMATCH);
}

// Returns false for most queries and links, which then need no proxy. The proxy decides the rest.
static bool may_compile(char **words) {
    bool has_source = false;
    while (*++words) {
        if (!fnmatch("@(-E|-M|-MM|--version|--preprocess)", *words, FNM_EXTMATCH)) {
            return false;
        }
        has_source |= !fnmatch("@(-x*|--x*|@*|-optf*|--options-file*|[!-]*.!(o|a|*so|*so.*|*/*))",
                               *words, FNM_EXTMATCH);
    }
    return has_source;
}

// Writes a hit's files under temporary names, and renames them once all are whole.
static bool write_outputs(const struct fields *answer) {
    char temporary[MOST_OUTPUTS][PATH_MAX + 32];
    const char *paths[MOST_OUTPUTS];
    bool is_written = true;
    int count = 0;
    for (struct field each = {0};
         count < MOST_OUTPUTS && (each = next_field(answer, each)).bytes;) {
        if (each.tag == OUTPUT_PATH) {
            paths[count] = each.bytes;
            each = next_field(answer, each);
            (void)snprintf(temporary[count], sizeof *temporary, "%s.kcache-%d", paths[count],
                           getpid());
            int fd = open(temporary[count++], O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                          each.tag == EXECUTABLE ? 0777 : 0666);
            struct stat old;
            if (fd >= 0 && each.tag == REWRITTEN && !stat(paths[count - 1], &old)) {
                fchmod(fd, old.st_mode);
            }
            is_written &= fd >= 0 && write_all(fd, each.bytes, each.size);
            is_written &= !close(fd);
        }
    }
    for (int i = 0; i < count; i++) {
        if (!is_written || rename(temporary[i], paths[i])) {
            is_written = false;
            unlink(temporary[i]);
        }
    }
    return is_written;
}

// Ends this process with a hit's files and messages. Returns if the files can't be written, so that
// the compiler reports that in its own words.
static void serve(const struct fields *answer) {
    sigset_t all, mask;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &mask); // so that Ctrl-C leaves no temporary file
    bool is_written = write_outputs(answer);
    sigprocmask(SIG_SETMASK, &mask, NULL);
    if (is_written) {
        struct field out = find_field(answer, STDOUT), errors = find_field(answer, STDERR);
        write_all(STDOUT_FILENO, out.bytes, out.size);
        write_all(STDERR_FILENO, errors.bytes, errors.size);
        _exit(EXIT_SUCCESS);
    }
}

// Does not return if the command hits, or is run under the tracer. Otherwise the compiler goes on
// untouched, and the result says whether the proxy has counted it.
//
// `program` is the process that `kcache run` has started. It is the proxy's client, since a proxy
// that ended with each command would have to start again for the next.
EXPORTED bool kcache_command(char **words, const char *program, void (*flag_lost_call)(void)) {
    const char *path = (const char *)getauxval(AT_EXECFN);
    char streams[64], folder[PATH_MAX], process[16];
    if (!is_a_compiler() || !may_compile(words)) {
        return false;
    }
    pid_t client = (pid_t)strtol(program, NULL, 10);
    client = client > 0 && !kill(client, 0) ? client : getpid();
    struct fields call = {0}, result = {0};
    (void)snprintf(process, sizeof process, "%d", getpid());
    add_text(&call, COMMAND, process);
    add_text(&call, FUNCTION, path);
    add_text(&call, FOLDER, getcwd(folder, sizeof folder));
    add_environment(&call);
    append_fields(&result, &call, 0, call.size);
    for (char **word = words; *word; word++) {
        add_text(&call, OPTION, *word);
    }
    add_text(&call, STREAMS, describe_streams(streams, sizeof streams) ? streams : NULL);
    struct fields answer = call.is_incomplete ? (struct fields){0} : ask_proxy(&call, client);
    bool is_counted = find_field(&answer, COUNTED).bytes;
    if (!answer.size) {
        flag_lost_call();
    } else if (find_field(&answer, OUTPUT_PATH).bytes) {
        serve(&answer);
    } else if (find_field(&answer, VARIABLE).bytes) {
        int status = run_traced(path, words, &answer, &result);
        if (result.is_incomplete) {
            hide_fields(&result, ENDING);
        }
        if (!ask_proxy(&result, client).size) {
            flag_lost_call();
        }
        if (status >= 0) {
            end_as(status);
        }
        is_counted = true;
    }
    free_fields(&call), free_fields(&answer), free_fields(&result);
    return is_counted;
}
