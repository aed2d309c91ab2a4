//go:build ibverbs

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include "library.h"

struct krp_library krp_library;

// find returns a function, or NULL. A function that the process has already comes first, as it would with ordinary
// linking. That lets LD_PRELOAD replace it. A library is never closed.
static void *find(const char *name, const char *version)
{
	void *preloaded = dlsym(RTLD_DEFAULT, name);
	if (preloaded)
		return preloaded;
	void *library = dlopen(strncmp(name, "ibv_", 4) == 0 ? "libibverbs.so.1" : "librdmacm.so.1", RTLD_NOW);
	return library ? dlvsym(library, name, version) : NULL;
}

const char *krp_load_library(void)
{
#define KRP_REQUIRE(name, version) \
	if (!(krp_library.name##_pointer = find(#name, version))) \
		return strdup(dlerror() ?: #name " is missing") ?: "out of memory";
#define KRP_TRY(name, version) krp_library.name##_pointer = find(#name, version);
	KRP_REQUIRED_FUNCTIONS(KRP_REQUIRE)
	KRP_OPTIONAL_FUNCTIONS(KRP_TRY)
	return NULL;
}
