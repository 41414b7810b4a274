// Gives a command the environment that kcache/run would, in the plainest cases: few flags or none,
// no config file, no setting but `frozen` and the paths of sound stores, and a kcache in its usual
// place. At the first doubt it returns, and Python does it all. A test compares the two.

#include "plain_run.h"

#include <asm/stat.h>
#include <linux/errno.h>
#include <linux/fcntl.h>

#include "command.h"
#include "constants.h"
#include "system.h"
#include "texts.h"

enum { MOST_VARIABLES = 4096, OWN_VARIABLES = 16 };
enum { S_IFMT = 0170000, S_IFREG = 0100000, S_IWOTH = 2, W_OK = 2 };
enum { OLDEST_PYTHON = 11, NEWEST_PYTHON = 30 };

struct flags {
    bool is_frozen, is_strict, has_report;
};

static char **given;

// Returns a variable's value, or NULL if it is empty or not set. `name` ends in "=".
static const char *value_of(const char *name) {
    for (char **each = given; *each; each++) {
        const char *value = after(*each, name);
        if (value) {
            return *value ? value : NULL;
        }
    }
    return NULL;
}

static bool exists(const char *path) {
    return !system_call(SYS_faccessat, AT_FDCWD, (long)path, 0, 0);
}

// Returns whether a path is absolute, and is spelled as Python would spell it.
static bool is_tidy(const char *path) {
    for (const char *at = path; *at; at++) {
        bool is_empty_part = *at == '/' && (!at[1] || at[1] == '/');
        if (is_empty_part || after(at, "/./") || equal(at, "/.") || after(at, "/..") ||
            *at <= ' ') {
            return false;
        }
    }
    return *path == '/';
}

// Returns one of the user's XDG folders, or "" if that takes more than a look at two variables.
static const char *users_folder(const char *variable, const char *below_home) {
    const char *chosen = value_of(variable), *home = value_of("HOME=");
    const char *path = chosen ? chosen : home ? JOINED(home, below_home) : "";
    return is_tidy(path) ? path : "";
}

// Returns 1 for a readable folder that not everyone may write to, 0 if it is absent, or else -1.
static int state_of(const char *folder) {
    static struct stat status;
    long fd = system_call(SYS_openat, AT_FDCWD, (long)folder, O_RDONLY | O_DIRECTORY, 0);
    if (fd < 0) {
        return fd == -ENOENT ? 0 : -1;
    }
    long failure = system_call(SYS_fstat, fd, (long)&status, 0, 0);
    system_call(SYS_close, fd, 0, 0, 0);
    return failure || status.st_mode & S_IWOTH ? -1 : 1;
}

// Returns whether kcache/store/health.py would have nothing to say of a store.
static bool is_sound(const char *store, bool must_exist) {
    bool is_bad = !is_tidy(store) || state_of(store) < 0, has_a_bucket = false;
    const char *rest = BUCKETS;
    for (const char *name; (name = next_item(&rest));) {
        int bucket = state_of(JOINED(store, "/", name));
        is_bad = is_bad || bucket < 0 || state_of(JOINED(store, "/", name, "/entries")) < 0;
        has_a_bucket = has_a_bucket || bucket;
    }
    return !is_bad && (has_a_bucket || !must_exist);
}

static bool has_plain_settings(const char *store) {
    for (char **each = given; *each; each++) {
        bool is_a_path = after(*each, "KCACHE_DIR=") || after(*each, "KCACHE_LAYERS=") ||
                         after(*each, "KCACHE_TRUSTED_KEYS=");
        bool is_known = is_a_path || equal(*each, "KCACHE_FROZEN=1");
        if ((after(*each, "KCACHE_") && !is_known) || after(*each, "PYTHONHOME=")) {
            return false;
        }
    }
    const char *config = users_folder("XDG_CONFIG_HOME=", "/.config");
    bool is_plain = *config && !exists(JOINED(config, "/kcache/config.toml"));
    const char *layers = value_of("KCACHE_LAYERS="), *keys = value_of("KCACHE_TRUSTED_KEYS=");
    for (const char *path; (path = next_item(&layers));) {
        is_plain = is_plain && is_sound(path, true);
    }
    for (const char *path; (path = next_item(&keys));) {
        is_plain = is_plain && is_tidy(path);
    }
    return is_plain && is_sound(store, false);
}

// Returns the Python that the script's first line names, or "" if that line is not just a path.
static const char *python_of(const char *script) {
    static char start[PATH_MAX];
    long fd = system_call(SYS_openat, AT_FDCWD, (long)script, O_RDONLY, 0);
    system_call(SYS_read, fd, (long)start, sizeof start - 1, 0);
    system_call(SYS_close, fd, 0, 0, 0);
    const char *line = after(start, "#!"), *python = line ? up_to(line, '\n') : "";
    const char *name = after(python, parent(python));
    return is_tidy(python) && name && after(name, "/python") ? python : "";
}

// Returns the folder of the package that was installed with the script, or "" if that is unclear.
static const char *package_of(const char *script) {
    const char *found = "";
    for (int minor = OLDEST_PYTHON; minor <= NEWEST_PYTHON; minor++) {
        const char *path = JOINED(parent(parent(script)), "/lib/python3.", decimal(minor),
                                  "/site-packages/kcache");
        if (exists(JOINED(path, "/background.py"))) {
            found = *found ? "?" : path;
        }
    }
    found = *found ? found : EDITABLE_PACKAGE;
    return is_tidy(found) && !has_any(found, ":$") ? found : "";
}

// Returns the folders of PYTHONPATH, each after a line feed, or NULL if Python must look at them.
static const char *module_path(void) {
    const char *rest = value_of("PYTHONPATH="), *lines = "";
    for (const char *folder; (folder = next_item(&rest));) {
        if (!is_tidy(folder) || exists(JOINED(folder, "/kcache"))) {
            return NULL;
        }
        lines = JOINED(lines, "\n", folder);
    }
    return lines;
}

// Returns whether a report can replace what is at a path: an ordinary file, or nothing.
static bool may_be_a_report(const char *path) {
    static struct stat status;
    long failure =
        system_call(SYS_newfstatat, AT_FDCWD, (long)path, (long)&status, AT_SYMLINK_NOFOLLOW);
    const char *folder = has_any(path, "/") ? parent(path) : ".";
    return *path && *path != '-' && !after(path, "/dev/std") &&
           (failure ? failure == -ENOENT : (status.st_mode & S_IFMT) == S_IFREG) &&
           !system_call(SYS_faccessat, AT_FDCWD, (long)folder, W_OK, 0);
}

// Reads the words after `run`. Returns those of the command, or NULL to leave them all to Python.
static char **read_flags(char **words, struct flags *flags) {
    for (; *words && !equal(*words, "--"); words++) {
        const char *report = equal(*words, "--report") ? *++words : after(*words, "--report=");
        if (report && may_be_a_report(report)) {
            flags->has_report = true;
        } else if (!report && equal(*words, "--frozen")) {
            flags->is_frozen = true;
        } else if (!report && equal(*words, "--strict")) {
            flags->is_strict = true;
        } else {
            return NULL;
        }
    }
    return *words && words[1] && *words[1] ? words + 1 : NULL;
}

const char *run_if_plain(char **arguments, char **inherited, const char *script) {
    given = inherited;
    struct flags flags = {.is_frozen = value_of("KCACHE_FROZEN=")};
    char **words =
        *arguments && equal(arguments[1], "run") ? read_flags(arguments + 2, &flags) : NULL;
    // With both flags, Python must watch the command's processes from their first moment on.
    if (!words || (flags.is_frozen && flags.is_strict)) {
        return NULL;
    }
    long pid = system_call(SYS_getpid, 0, 0, 0, 0), starter = system_call(SYS_getppid, 0, 0, 0, 0);
    const char *cache = users_folder("XDG_CACHE_HOME=", "/.cache"),
               *chosen = value_of("KCACHE_DIR=");
    const char *store = chosen ? chosen : *cache ? JOINED(cache, "/kcache") : "";
    const char *python = python_of(script), *package = package_of(script), *modules = module_path();
    const char *hook = JOINED(package, "/lib/", MACHINE, "/hook.so");
    const char *preloaded = value_of("LD_PRELOAD="), *python_path = value_of("PYTHONPATH=");
    if (!(*python && *package && modules && exists(hook) && has_plain_settings(store))) {
        return NULL;
    }
    for (const char *at = preloaded; at && *at; at++) {
        if (after(at, "/hook.so")) { // of an outer `kcache run`, which Python would take out
            return NULL;
        }
    }

    static char *variables[MOST_VARIABLES + OWN_VARIABLES];
    char **next = variables;
    for (char **each = given; *each; each++) {
        if (each - given == MOST_VARIABLES) {
            return NULL;
        }
        if (!after(*each, "KCACHE_DIR=") && !after(*each, "PYTHONPATH=") &&
            !after(*each, "LD_PRELOAD=") && !after(*each, "KCACHE_FROZEN=")) {
            *next++ = *each;
        }
    }
    static long now[2]; // seconds and nanoseconds
    system_call(SYS_clock_gettime, 0, (long)now, 0, 0);
    const char *site = JOINED(package, "/run/site");
    *next++ = JOINED("KCACHE_DIR=", store);
    *next++ = JOINED("PYTHONPATH=", site, python_path ? ":" : "", python_path);
    *next++ = JOINED("LD_PRELOAD=", preloaded ? preloaded : "", preloaded ? ":" : "", package,
                     "/lib/libasan.so.detour/../", MACHINE, "/hook.so");
    *next++ = "KCACHE_RUN_CLIENTS=" CLIENTS;
    *next++ = JOINED("KCACHE_RUN_IMPORTS=" IMPORTS, flags.has_report ? " " REPORTED_IMPORTS : "");
    if (flags.has_report) {
        *next++ = "KCACHE_RUN_WATCH=" REPORTED_COMPILERS;
    }
    if (flags.is_frozen) {
        *next++ = "KCACHE_FROZEN=1";
    }
    *next++ = JOINED("KCACHE_RUN_LAUNCHER=", starter > 1 ? "" : "alone-",
                     decimal(starter > 1 ? starter : pid));
    *next++ = JOINED("KCACHE_RUN_STARTED=", decimal(now[0] * 1000 + now[1] / 1000000));
    *next++ = JOINED("KCACHE_RUN_HOOK=", hook);
    *next++ = JOINED("KCACHE_RUN_COMMANDS=", decimal(pid));
    *next++ = JOINED("KCACHE_RUN_SITE=", site);
    *next = JOINED("KCACHE_RUN_SPAWN=", python, "\n-E\n-P\n", package, "/background.py\nproxy\n\n",
                   modules);
    struct command command = {words, variables, value_of("PATH=")};
    bool may_fail_on_a_layer = flags.is_strict && value_of("KCACHE_LAYERS=");
    if (pid == 1 || flags.is_frozen || flags.has_report || may_fail_on_a_layer) {
        return start_as_child(command, python);
    }
    execute(command);
    return NULL;
}
