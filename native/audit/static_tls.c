// Under LD_AUDIT, glibc fixes the size of each thread's static storage before it has seen the
// program's libraries. One that needs much of it, as jemalloc does, would then fail to load.
//
// No code of the program's has run by then. So the process starts again, with a tunable that
// gives it the room that it would have had. Where glibc has no such tunable, it drops LD_AUDIT.

#define _GNU_SOURCE
#include "audit.h"

#include <stddef.h>
#include <sys/syscall.h>

#define OWN_PROGRAM "/proc/self/exe"
#define TUNABLES "GLIBC_TUNABLES="
#define TUNABLE "glibc.rtld.optional_static_tls="
#define ROOM_MADE "_KCACHE_TLS="

enum { DEFAULT_OF_THE_TUNABLE = 512, SPARE_IF_TUNED = 144, SPARE_OTHERWISE = 1024 };
enum { MOST_VARIABLES = 8192, MOST_TEXT = 4096 };

static char **arguments, **variables;

__attribute__((constructor)) static void start(int count, char **words, char **environment) {
    (void)count;
    arguments = words;
    char **end = environment;
    while (*end) {
        end++;
    }
    // A loader that was run as a command has no base, and has taken its own arguments away.
    for (const ElfW(auxv_t) *fact = (const ElfW(auxv_t) *)(end + 1); fact->a_type; fact++) {
        variables = fact->a_type == AT_BASE && fact->a_un.a_val ? environment : variables;
    }
}

static long system_call(long number, long first, long second, long third, long fourth) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third), "r"(r10)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x1 __asm__("x1") = second;
    register long x2 __asm__("x2") = third, x3 __asm__("x3") = fourth;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
#endif
}

static size_t static_tls_of(const struct link_map *map, bool can_be_tuned) {
    const ElfW(Ehdr) *header = (const ElfW(Ehdr) *)map->l_addr;
    bool is_static = false;
#if defined(__aarch64__)
    is_static = can_be_tuned; // its linkers leave the flag out, and more room does no harm
#endif
    (void)can_be_tuned;
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++) {
        is_static = is_static || (entry->d_tag == DT_FLAGS && (entry->d_un.d_val & DF_STATIC_TLS));
    }
    if (!is_static || !header || header->e_phoff != sizeof *header) {
        return 0;
    }
    const ElfW(Phdr) *segments = (const ElfW(Phdr) *)(header + 1);
    for (size_t i = 0; i < header->e_phnum; i++) {
        if (segments[i].p_type == PT_TLS) {
            return segments[i].p_memsz + segments[i].p_align;
        }
    }
    return 0;
}

static const char *variable(const char *start) {
    for (char **each = variables; *each; each++) {
        if (starts_with(*each, start)) {
            return *each;
        }
    }
    return start;
}

// The number after the last `name` in the text.
static size_t number_after(const char *text, const char *name, size_t name_size, size_t number) {
    for (; *text; text++) {
        if (starts_with(text, name)) {
            number = 0;
            // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the name has just matched
            for (const char *digit = text + name_size; *digit >= '0' && *digit <= '9'; digit++) {
                number = 10 * number + (*digit - '0');
            }
        }
    }
    return number;
}

// Writes both texts and the number into a buffer of MOST_TEXT bytes.
static char *joined(char *buffer, const char *first, const char *second, size_t number) {
    char *end = buffer;
    for (; *first && end < buffer + MOST_TEXT / 2; first++) {
        *end++ = *first;
    }
    for (; *second; second++) {
        *end++ = *second;
    }
    size_t power = 1;
    while (number / power >= 10) {
        power *= 10;
    }
    for (; power; power /= 10) {
        *end++ = (char)('0' + number / power % 10);
    }
    *end = '\0';
    return buffer;
}

static void start_again(size_t needed, size_t made, bool can_be_tuned) {
    static char *changed[MOST_VARIABLES + 3], tunables[MOST_TEXT], room[MOST_TEXT];
    size_t count = 0;
    for (char **each = variables; *each && count < MOST_VARIABLES; each++) {
        bool is_ours = starts_with(*each, TUNABLES) || starts_with(*each, ROOM_MADE);
        if (can_be_tuned ? !is_ours : !starts_with(*each, "LD_AUDIT=")) {
            changed[count++] = *each;
        }
    }
    if (can_be_tuned) {
        const char *given = variable(TUNABLES);
        size_t before = number_after(given, TUNABLE, sizeof TUNABLE - 1, DEFAULT_OF_THE_TUNABLE);
        const char *added = given[sizeof TUNABLES - 1] ? ":" TUNABLE : TUNABLE;
        changed[count++] = joined(tunables, given, added, before + needed - made);
        changed[count++] = joined(room, ROOM_MADE, "", needed);
    }
    changed[count] = NULL;
    // By its real path if it still has one, since a process is named after that.
    static char program[MOST_TEXT];
    system_call(SYS_readlinkat, 0, (long)OWN_PROGRAM, (long)program, MOST_TEXT - 1);
    system_call(SYS_execve, (long)program, (long)arguments, (long)changed, 0);
    system_call(SYS_execve, (long)OWN_PROGRAM, (long)arguments, (long)changed, 0);
}

void make_room_for_tls(const struct link_map *map, bool can_be_tuned) {
    static size_t needed;
    size_t more = variables ? static_tls_of(map, can_be_tuned) : 0;
    size_t made = more ? number_after(variable(ROOM_MADE), ROOM_MADE, sizeof ROOM_MADE - 1, 0) : 0;
    needed += more;
    if (more && needed > made + (can_be_tuned ? SPARE_IF_TUNED : SPARE_OTHERWISE)) {
        start_again(needed, made, can_be_tuned);
    }
}
