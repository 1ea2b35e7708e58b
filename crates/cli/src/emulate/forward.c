/* A library that stands in for one of NVIDIA's. Each of its functions jumps to the emulator's of the same name.
 *
 * "functions.h" lists them. EMULATOR is the emulator's file name, FOLDER is where it was when this was compiled,
 * VERSION is the library's major version, and NOT_SUPPORTED is its status of that meaning. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct function {
    void *target;
    const char *name;
    long returns_status;
};

/* A jump leaves the arguments and the return address as they are. It passes the function's record in a scratch
 * register, which only `absent` reads. */
#if defined(__x86_64__)
#define JUMP "endbr64; lea 1f(%rip), %r11; jmp *(%r11)\n"
#define ABSENT "endbr64; mov %r11, %rdi; jmp unsupported\n"
#elif defined(__aarch64__)
#define JUMP "hint 34; adrp x16, 1f; add x16, x16, :lo12:1f; ldr x17, [x16]; br x17\n"
#define ABSENT "hint 34; mov x0, x16; b unsupported\n"
#else
#error "The emulator needs x86-64 or AArch64."
#endif

/* Each program or library that links the archive uses its own copy, whose records it has filled before it calls. */
#ifdef ARCHIVE
#define VISIBILITY ".hidden \\name\n"
#else
#define VISIBILITY
#endif

__asm__(".macro function name, returns_status\n"
        ".text; .globl \\name; .type \\name, %function\n" VISIBILITY "\\name: " JUMP ".size \\name, . - \\name\n"
        ".section .rodata; 2: .asciz \"\\name\"\n"
        ".section .data.functions; 1: .quad absent, 2b, \\returns_status\n"
        ".endm\n"
        ".text; absent: " ABSENT ".section .data.functions, \"aw\"; .balign 8; first_function:\n"
#include "functions.h"
        ".section .data.functions; end_of_functions:\n"
        ".text\n");

extern struct function first_function[] __attribute__((visibility("hidden")));
extern struct function end_of_functions[] __attribute__((visibility("hidden")));
static void (*refuse)(const char *name);

/* A function that has no status cannot say that it failed, so it ends the program. */
__attribute__((used)) static int unsupported(const struct function *function) {
    if (refuse) refuse(function->name);
    if (!function->returns_status) abort();
    return NOT_SUPPORTED;
}

/* This runs before the constructors by which the program registers its kernels. */
__attribute__((constructor(101))) static void load(void) {
    void *emulator = dlopen(EMULATOR, RTLD_NOW);
    if (!emulator) emulator = dlopen(FOLDER "/" EMULATOR, RTLD_NOW);
    if (!emulator) {
        fprintf(stderr, "anabranch: run this program with `anabranch emulate`: %s\n", dlerror());
        _exit(127);
    }
    refuse = (void (*)(const char *))dlsym(emulator, "anabranch_unsupported");
    for (struct function *function = first_function; function != end_of_functions; function++) {
        /* Where versions give one name different parameters, the emulator has a function such as `name_abi12`. */
        char versioned[256];
        snprintf(versioned, sizeof versioned, "%s_abi%d", function->name, VERSION);
        void *target = dlsym(emulator, versioned);
        if (target || (target = dlsym(emulator, function->name))) function->target = target;
    }
    dlerror();
}
