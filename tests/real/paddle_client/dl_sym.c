/* Paddle's client looks up libc's mutex functions with _dl_sym, which glibc 2.34 stopped exporting. */
#include <dlfcn.h>

void *_dl_sym(void *handle, const char *name, void *caller) {
    return dlsym(dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD), name);
}
