// The functions that have the same form in CUDA and in HIP. The including file defines VISIBLE_DEVICES, and has the function ready.
#include <stdio.h>
#include <stdlib.h>
#include "memory.h"

static bool is_started;

// ready returns 0 if the calling thread may use the GPU's memory.
static int ready(const char *function);

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static int gpu_at(int ordinal) { return modelgpu_visible(VISIBLE_DEVICES, ordinal); }

static int check_device(const char *function, int ordinal)
{
	modelgpu_called(function);
	return !is_started ? NOT_INITIALIZED : gpu_at(ordinal) < 0 ? INVALID_DEVICE : 0;
}

static int start(const char *function)
{
	modelgpu_called(function);
	int code = setting("MODELNIC_GPU_INIT_ERROR", 0) ?: gpu_at(0) < 0 ? NO_DEVICE : 0;
	is_started = !code;
	return code;
}

static int count_devices(const char *function, int *count)
{
	for (*count = 0; gpu_at(*count) >= 0;)
		++*count;
	return check_device(function, 0);
}

static int print_about(const char *function, int ordinal, char *text, int room, const char *format)
{
	snprintf(text, room, format, gpu_at(ordinal));
	return check_device(function, ordinal);
}

static const char *error_name(int code, const char *const names[static 6])
{
	const int codes[] = { INVALID_VALUE, OUT_OF_MEMORY, 35, NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT };
	for (size_t i = 0; i < sizeof codes / sizeof *codes; i++)
		if (codes[i] == code)
			return names[i];
	return NULL;
}
