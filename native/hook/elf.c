#include "elf.h"

// NOLINTBEGIN(bugprone-macro-parentheses): `segment` is the name of a variable
#define EACH_SEGMENT(segment, object)                                                              \
    for (const ElfW(Phdr) *segment = (object)->dlpi_phdr;                                          \
         (segment) < (object)->dlpi_phdr + (object)->dlpi_phnum; (segment)++)
// NOLINTEND(bugprone-macro-parentheses)

static uintptr_t page_of(uintptr_t address) { return address - address % getpagesize(); }

static const ElfW(Phdr) * segment_at(const object *object, ElfW(Word) type, uintptr_t address) {
    EACH_SEGMENT(segment, object) {
        if (segment->p_type == type &&
            address - (object->dlpi_addr + segment->p_vaddr) < segment->p_memsz) {
            return segment;
        }
    }
    return NULL;
}

// The dl_iterate_phdr callback of object_at. On entry, `found->dlpi_addr` is the address to find.
static int find_object(object *each, size_t size, void *result) {
    (void)size;
    object *found = result;
    if (!segment_at(each, PT_LOAD, found->dlpi_addr)) {
        return 0;
    }
    found->dlpi_addr = each->dlpi_addr;
    found->dlpi_name = each->dlpi_name;
    found->dlpi_phdr = each->dlpi_phdr;
    found->dlpi_phnum = each->dlpi_phnum;
    return 1;
}

object object_at(uintptr_t address) {
    object found = {.dlpi_addr = address};
    dl_iterate_phdr(find_object, &found);
    return found;
}

static uintptr_t dynamic_value(const object *object, ElfW(Sxword) tag) {
    EACH_SEGMENT(segment, object) {
        const ElfW(Dyn) *entry = (const ElfW(Dyn) *)(object->dlpi_addr + segment->p_vaddr);
        for (; segment->p_type == PT_DYNAMIC && entry->d_tag != DT_NULL; entry++) {
            if (entry->d_tag == tag) {
                return entry->d_un.d_val;
            }
        }
    }
    return 0;
}

// Returns the table that a dynamic entry points to, or NULL. The loader makes some of these
// addresses absolute, and leaves others relative to the object's base.
static void *dynamic_table(const object *object, ElfW(Sxword) tag) {
    uintptr_t address = dynamic_value(object, tag);
    return (void *)(address && address < object->dlpi_addr ? object->dlpi_addr + address : address);
}

const char *linked_name(const object *object) {
    const char *names = dynamic_table(object, DT_STRTAB);
    const ElfW(Verdef) *first = dynamic_table(object, DT_VERDEF);
    const ElfW(Verdaux) *name = first ? (const void *)((const char *)first + first->vd_aux) : NULL;
    return names ? names + (name ? name->vda_name : dynamic_value(object, DT_SONAME)) : "";
}

// Counts the dynamic symbols. Their number is stored nowhere but in the hash table: DT_HASH states
// it, and DT_GNU_HASH implies it by the end of its last chain.
static size_t count_symbols(const object *object) {
    const uint32_t *hash = dynamic_table(object, DT_HASH);
    if (hash || !(hash = dynamic_table(object, DT_GNU_HASH))) {
        return hash ? hash[1] : 0;
    }
    const uint32_t first = hash[1], *buckets = hash + 4 + 2 * (size_t)hash[2];
    const uint32_t *chains = buckets + hash[0];
    uint32_t last = 0;
    for (uint32_t i = 0; i < hash[0]; i++) {
        last = buckets[i] > last ? buckets[i] : last;
    }
    while (last >= first && !(chains[last - first] & 1)) {
        last++;
    }
    return last >= first ? last + 1 : first;
}

size_t dynamic_symbols(const object *object, ElfW(Sym) * *symbols, const char **names) {
    *symbols = dynamic_table(object, DT_SYMTAB);
    *names = dynamic_table(object, DT_STRTAB);
    return *symbols && *names ? count_symbols(object) : 0;
}

// Returns the protection that the loader gave the page at this address, allowing for RELRO.
static int protection_at(const object *object, uintptr_t address) {
    const ElfW(Phdr) *segment = segment_at(object, PT_LOAD, address);
    const ElfW(Phdr) *sealed = segment_at(object, PT_GNU_RELRO, address);
    if (sealed && address < page_of(object->dlpi_addr + sealed->p_vaddr + sealed->p_memsz)) {
        return PROT_READ;
    }
    ElfW(Word) flags = segment ? segment->p_flags : PF_W;
    return PROT_READ | (flags & PF_W ? PROT_WRITE : 0) | (flags & PF_X ? PROT_EXEC : 0);
}

// Writes words to a page, which is made writable for that moment if necessary.
//
// The page keeps its other permissions meanwhile. So a system that forbids writable code refuses
// before anything has changed, rather than when the page has to become executable again.
static bool write_words(uintptr_t *place, const uintptr_t *words, size_t count, int protection) {
    void *page = (void *)page_of((uintptr_t)place);
    bool is_protected = !(protection & PROT_WRITE);
    // NOLINTNEXTLINE(clang-analyzer-security.MmapWriteExec): brief and deliberate, see above
    if (is_protected && mprotect(page, getpagesize(), protection | PROT_WRITE)) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        __atomic_store_n(&place[i], words[i], __ATOMIC_RELEASE);
    }
    if (is_protected) {
        mprotect(page, getpagesize(), protection);
    }
    return true;
}

bool overwrite(const object *object, void *place, uintptr_t value) {
    return write_words(place, &value, 1, protection_at(object, (uintptr_t)place));
}

// A trampoline is two words: this machine code, and the address that it jumps to.
#if defined(__x86_64__)
static const uintptr_t JUMP = 0xcccc0000000225ff; // jmp *2(%rip); int3; int3
#else
static const uintptr_t JUMP = 0xd61f022058000051; // ldr x17, .+8; br x17
#endif
enum { TRAMPOLINE_SIZE = 2 * sizeof JUMP };

static void flush_instructions(uintptr_t address) {
#if defined(__aarch64__)
    __asm__ volatile("dc cvau, %0; dsb ish; ic ivau, %0; dsb ish; isb" : : "r"(address) : "memory");
#endif
    (void)address;
}

uintptr_t add_trampoline(const object *object, uintptr_t target) {
    const ElfW(Phdr) *before = NULL;
    EACH_SEGMENT(segment, object) {
        if (segment->p_type != PT_LOAD) {
            continue;
        }
        if (before && !(before->p_flags & PF_W)) {
            uintptr_t start = object->dlpi_addr + before->p_vaddr, end = start + before->p_memsz;
            uintptr_t place = end + -end % TRAMPOLINE_SIZE;
            // dladdr goes by a segment's size, so extend the segment to cover the trampoline.
            if (place + TRAMPOLINE_SIZE <= page_of(object->dlpi_addr + segment->p_vaddr)) {
                const uintptr_t words[] = {JUMP, target};
                if (!write_words((uintptr_t *)place, words, 2, PROT_READ | PROT_EXEC) ||
                    !overwrite(object, (void *)&before->p_memsz, place + TRAMPOLINE_SIZE - start)) {
                    return 0;
                }
                flush_instructions(place);
                return place;
            }
        }
        before = segment;
    }
    return 0;
}

static void rebind_table(const object *object, const ElfW(Rela) * table, size_t first, size_t size,
                         uintptr_t (*replacement)(uintptr_t)) {
    for (size_t i = first; table && i < size / sizeof *table; i++) {
        uintptr_t *slot = (uintptr_t *)(object->dlpi_addr + table[i].r_offset), value = 0;
        bool is_address = ELF64_R_SYM(table[i].r_info) && table[i].r_offset % sizeof *slot == 0;
        if (is_address && (value = replacement(*slot)) != *slot) {
            overwrite(object, slot, value);
        }
    }
}

static int rebind_object(object *each, size_t size, void *replacement) {
    (void)size;
    // Skip the relative relocations, which come first. They are by far the most numerous, and refer
    // to no symbol.
    rebind_table(each, dynamic_table(each, DT_RELA), dynamic_value(each, DT_RELACOUNT),
                 dynamic_value(each, DT_RELASZ), replacement);
    rebind_table(each, dynamic_table(each, DT_JMPREL), 0, dynamic_value(each, DT_PLTRELSZ),
                 replacement);
    return 0;
}

void rebind(uintptr_t (*replacement)(uintptr_t)) { dl_iterate_phdr(rebind_object, replacement); }
