// The libc functions that the hook uses. Every import is weak and unversioned, and the hook depends
// on no library. So it loads into any process, whichever libc that process has, and pulls in
// nothing else.

#pragma once

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <link.h>
#include <linux/limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#pragma weak close
#pragma weak dl_iterate_phdr
#pragma weak dlopen
#pragma weak dlsym
#pragma weak environ
#pragma weak free
#pragma weak getenv
#pragma weak getpagesize
#pragma weak getpid
#pragma weak getppid
#pragma weak gnu_get_libc_version
#pragma weak malloc
#pragma weak mprotect
#pragma weak open
#pragma weak pwrite
#pragma weak read
#pragma weak readlink
#pragma weak sendmsg
#pragma weak setenv
#pragma weak socket
#pragma weak strcmp
#pragma weak strlen
#pragma weak strncmp
#pragma weak strstr
#pragma weak write
