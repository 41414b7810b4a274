// The part of libc that the hook uses. Every import is weak and has no version, and the hook needs
// no other library. So it loads into any process, whatever libc that has, and brings nothing along.

#pragma once

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <linux/limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#pragma weak close
#pragma weak dl_iterate_phdr
#pragma weak dlopen
#pragma weak dlsym
#pragma weak environ
#pragma weak free
#pragma weak getenv
#pragma weak getpagesize
#pragma weak malloc
#pragma weak mprotect
#pragma weak open
#pragma weak pwrite
#pragma weak readlink
#pragma weak strcmp
#pragma weak strlen
#pragma weak strncmp
#pragma weak strstr
