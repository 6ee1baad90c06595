/* With LD_PRELOAD, this copies the folder LIVE before each change that SQLite makes to a file.
   Each copy is what a kill at that moment would leave. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

static void snapshot(void)
{
    if (getenv("LIVE") && system("cp -r \"$LIVE\" \"$(mktemp -d -p \"$KILLED\")\""))
        abort();
}

__attribute__((constructor)) static void leave_children_alone(void) { unsetenv("LD_PRELOAD"); }

#define WATCH(type, name, parameters, arguments) \
    type name parameters \
    { \
        snapshot(); \
        return ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
    }

WATCH(ssize_t, pwrite64, (int file, const void *data, size_t bytes, off64_t at), (file, data, bytes, at))
WATCH(int, ftruncate64, (int file, off64_t bytes), (file, bytes))
WATCH(int, unlink, (const char *path), (path))
