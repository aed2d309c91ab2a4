// What the model NIC offers to the stand-ins for the GPU libraries. Each function that returns an int gives 0 or one of these codes.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// CUDA and HIP have the same numbers for these errors.
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };

// A dma-buf is a file that has this in it.
struct dmabuf {
	uint64_t addr, length;
};

#pragma GCC visibility push(default)
// modelgpu_called traces a call of a library.
void modelgpu_called(const char *function);
// modelgpu_visible gives the number of the GPU that has an ordinal, or -1. variable may name a list of the visible GPUs.
int modelgpu_visible(const char *variable, int ordinal);
size_t modelgpu_size(void);
bool modelgpu_is_busy(int gpu);
int modelgpu_alloc(int gpu, uint64_t *addr, size_t length);
int modelgpu_free(uint64_t addr);
// modelgpu_copy takes NULL for host if it is to fill the memory with one byte.
int modelgpu_copy(uint64_t addr, void *host, size_t length, bool inwards, unsigned char byte);
int modelgpu_export(uint64_t addr, size_t length, int *fd);
#pragma GCC visibility pop
