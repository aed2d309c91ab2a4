package main

// This file is part of every build that uses cgo, because the C library then makes the runtime's threads.

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

static int krp_is_limited(int resource)
{
	struct rlimit limit;
	return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

// glibc gives each thread a stack of 8 MiB and an arena of 64 MiB. Both are hardly touched, but resource limits count
// them in full, so a few more threads would end the process. This runs before Go's runtime starts its threads.
__attribute__((constructor)) static void krp_shrink_threads(void)
{
#ifdef __GLIBC__
	pthread_attr_t attributes;
	if (!krp_is_limited(RLIMIT_DATA) && !krp_is_limited(RLIMIT_AS))
		return;
	mallopt(M_ARENA_MAX, 1);
	int (*set_default)(const pthread_attr_t *) = dlsym(RTLD_DEFAULT, "pthread_setattr_default_np"); // glibc 2.17 lacks it.
	if (!set_default || pthread_attr_init(&attributes) != 0)
		return;
	if (pthread_attr_setstacksize(&attributes, 512 << 10) == 0)
		set_default(&attributes);
	pthread_attr_destroy(&attributes);
#endif
}
*/
import "C"
