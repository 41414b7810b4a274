// A program that is linked with NVRTC and nvJitLink. It prints what their getters say.
//
//   program once | link | ptx | crowd | many COUNT

#include <nvJitLink.h>
#include <nvrtc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call)                                                                                \
    if (call) {                                                                                    \
        fprintf(stderr, "line %d failed\n", __LINE__);                                             \
        abort();                                                                                   \
    }
#define GETTERS(kind) nvrtcGet##kind##Size, nvrtcGet##kind

struct output {
    char *bytes;
    size_t size;
};

static const char *source =
    "#include \"near.h\"\n#include <in_memory.h>\n"
    "template <int I> __global__ void k(int* x) { int unused; *x = V + W + N; }\n"
    "__device__ char file[] = __FILE__;";

static nvrtcProgram compiled(int number, const char *option, const char *another) {
    const char *text = "#define W 2", *name = "in_memory.h";
    char define[32];
    nvrtcProgram program;
    snprintf(define, sizeof define, "-DN=%d", number);
    const char *options[] = {define, option, another};
    CHECK(nvrtcCreateProgram(&program, source, "./src/k.cu", 1, &text, &name));
    CHECK(nvrtcAddNameExpression(program, "k<1>"));
    CHECK(nvrtcCompileProgram(program, another ? 3 : 2, options));
    return program;
}

// The buffer has no byte to spare, so that AddressSanitizer notices one too many.
static struct output get(nvrtcProgram program, nvrtcResult (*size)(nvrtcProgram, size_t *),
                         nvrtcResult (*bytes)(nvrtcProgram, char *)) {
    struct output output;
    CHECK(size(program, &output.size));
    CHECK(bytes(program, output.bytes = malloc(output.size)));
    return output;
}

static void save(const char *name, struct output output) {
    FILE *file = fopen(name, "wb");
    fwrite(output.bytes, 1, output.size, file);
    fclose(file);
    free(output.bytes);
}

static void once(void) {
    nvrtcProgram program = compiled(0, "-arch=sm_90", NULL);
    const char *name = NULL;
    save("cubin", get(program, GETTERS(CUBIN)));
    save("ptx", get(program, GETTERS(PTX)));
    save("ltoir", get(program, GETTERS(LTOIR)));
    save("log", get(program, GETTERS(ProgramLog)));
    printf("%d ", nvrtcGetLoweredName(program, "k<2>", &name));
    printf("%d ", nvrtcGetLoweredName(program, "k<1>", &name));
    printf("%s %d\n", name, nvrtcGetPTXSize(program, NULL));
    CHECK(nvrtcDestroyProgram(&program));

    const char *option = "-arch=sm_90";
    CHECK(nvrtcCreateProgram(&program, "wrong;", NULL, 0, NULL, NULL));
    printf("%d\n", nvrtcCompileProgram(program, 1, &option));
    save("refusal", get(program, GETTERS(ProgramLog)));
    save("nothing", get(program, GETTERS(PTX)));
    CHECK(nvrtcDestroyProgram(&program));
}

static void link_it(void) {
    nvrtcProgram program = compiled(0, "-arch=sm_90", "-dlto");
    struct output ir = get(program, GETTERS(LTOIR)), output;
    const char *options[] = {"-arch=sm_90", "-lto", "-ptx"};
    for (int wants_ptx = 0; wants_ptx < 2; wants_ptx++) {
        nvJitLinkHandle link;
        size_t size = 0;
        CHECK(nvJitLinkCreate(&link, 2 + wants_ptx, options));
        CHECK(nvJitLinkAddData(link, NVJITLINK_INPUT_LTOIR, ir.bytes, ir.size, "k"));
        CHECK(nvJitLinkComplete(link));
        printf("%d %zu ", nvJitLinkGetInfoLogSize(link, &size), size);
        printf("%d %zu\n", nvJitLinkGetErrorLogSize(link, &size), size);
        if (nvJitLinkGetLinkedCubinSize(link, &output.size) == NVJITLINK_SUCCESS) {
            CHECK(nvJitLinkGetLinkedCubin(link, output.bytes = malloc(output.size)));
            save("linked-cubin", output);
        } else {
            CHECK(nvJitLinkGetLinkedPtxSize(link, &output.size));
            CHECK(nvJitLinkGetLinkedPtx(link, output.bytes = malloc(output.size)));
            save("linked-ptx", output);
        }
        CHECK(nvJitLinkDestroy(&link));
    }
    free(ir.bytes);
    CHECK(nvrtcDestroyProgram(&program));
}

// PTX is compiled as it is added. The second link gets invalid PTX after the valid PTX.
static void link_ptx(void) {
    nvrtcProgram program = compiled(0, "-arch=compute_90", "-rdc=true");
    struct output ptx = get(program, GETTERS(PTX)), output;
    const char *option = "-arch=sm_90", wrong[] = ".version 8.0\n.target sm_90\nwrong";
    for (int is_wrong = 0; is_wrong < 2; is_wrong++) {
        nvJitLinkHandle link;
        char log[4096] = "not written";
        CHECK(nvJitLinkCreate(&link, 1, &option));
        CHECK(nvJitLinkAddData(link, NVJITLINK_INPUT_PTX, ptx.bytes, ptx.size, NULL));
        CHECK(nvJitLinkAddFile(link, NVJITLINK_INPUT_LIBRARY, "libcudadevrt.a"));
        if (is_wrong) {
            printf("%d ", nvJitLinkAddData(link, NVJITLINK_INPUT_PTX, wrong, sizeof wrong, "w"));
        } else {
            CHECK(nvJitLinkComplete(link));
            CHECK(nvJitLinkGetLinkedCubinSize(link, &output.size));
            CHECK(nvJitLinkGetLinkedCubin(link, output.bytes = malloc(output.size)));
            save("linked-cubin", output);
        }
        CHECK(nvJitLinkGetErrorLog(link, log));
        puts(log);
        CHECK(nvJitLinkDestroy(&link));
    }
    save("ptx", ptx);
    CHECK(nvrtcDestroyProgram(&program));
}

// Aborts unless it gets the code that it asked for. V is 1000.
static void check_one(int number) {
    nvrtcProgram program = compiled(number, "-arch=compute_90", NULL);
    struct output ptx = get(program, GETTERS(PTX));
    char value[32];
    snprintf(value, sizeof value, ", %d;", 1002 + number);
    CHECK(!strstr(ptx.bytes, value));
    free(ptx.bytes);
    CHECK(nvrtcDestroyProgram(&program));
}

static void *check_some(void *first) {
    for (int i = 0; i < 30; i++) {
        check_one((int)((intptr_t)first + i) % 5);
    }
    return NULL;
}

static void crowd(void) {
    pthread_t threads[8];
    for (intptr_t i = 0; i < 8; i++) {
        pthread_create(&threads[i], NULL, check_some, (void *)i);
    }
    for (int i = 0, status = 0; i < 10; i++) {
        pid_t child = fork();
        if (!child) {
            check_one(i % 5);
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) != child || status);
    }
    for (int i = 0; i < 8; i++) {
        pthread_join(threads[i], NULL);
    }
}

// Prints this process's resident pages and its lowest free descriptor.
static void print_usage(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) != 1);
    printf("%ld %d\n", pages, fileno(file));
    fclose(file);
}

int main(int count, char **words) {
    if (!strcmp(words[1], "once")) {
        once();
    } else if (!strcmp(words[1], "link")) {
        link_it();
    } else if (!strcmp(words[1], "ptx")) {
        link_ptx();
    } else if (!strcmp(words[1], "crowd")) {
        crowd();
    }
    for (int i = 0, last = count > 2 ? atoi(words[2]) : -1; i <= last; i++) {
        check_one(i % 3);
        if (i == last / 10 || i == last) {
            print_usage();
        }
    }
}
