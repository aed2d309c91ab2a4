// The functions of CUDA's driver and of HIP are called through one table each, which driver.c fills at run time.
// The two libraries give most of these functions the same form. Each function returns 0 or the library's error code.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Each entry has a field, its arguments, and its symbols in CUDA and in HIP. A symbol is NULL if that library needs none.
#define KRP_GPU_FUNCTIONS(X) \
	X(init, (unsigned), "cuInit", "hipInit") \
	X(version, (int *), "cuDriverGetVersion", "hipDriverGetVersion") \
	X(count, (int *), "cuDeviceGetCount", "hipGetDeviceCount") \
	X(get, (int *, int), "cuDeviceGet", "hipDeviceGet") \
	X(name, (char *, int, int), "cuDeviceGetName", "hipDeviceGetName") \
	X(address, (char *, int, int), "cuDeviceGetPCIBusId", "hipDeviceGetPCIBusId") \
	X(memory, (size_t *, int), "cuDeviceTotalMem_v2", "hipDeviceTotalMem") \
	X(attribute, (int *, int, int), "cuDeviceGetAttribute", NULL) \
	X(retain, (void **, int), "cuDevicePrimaryCtxRetain", NULL) \
	X(release, (int), "cuDevicePrimaryCtxRelease", NULL) \
	X(set_context, (void *), "cuCtxSetCurrent", NULL) \
	X(set_device, (int), NULL, "hipSetDevice") \
	X(alloc, (uint64_t *, size_t), "cuMemAlloc_v2", "hipMalloc") \
	X(free, (uint64_t), "cuMemFree_v2", "hipFree") \
	X(fill, (uint64_t, unsigned char, size_t), "cuMemsetD8_v2", "hipMemsetD8") \
	X(copy_in, (uint64_t, const void *, size_t), "cuMemcpyHtoD_v2", "hipMemcpyHtoD") \
	X(copy_out, (void *, uint64_t, size_t), "cuMemcpyDtoH_v2", "hipMemcpyDtoH") \
	X(synchronize, (void), "cuCtxSynchronize", "hipDeviceSynchronize")

struct krp_driver {
#define KRP_GPU_FIELD(field, arguments, cuda, hip) int (*field) arguments;
	KRP_GPU_FUNCTIONS(KRP_GPU_FIELD)
	// Each of these is NULL in the other library, or in one that is too old.
	int (*cuda_error_name)(int, const char **);
	int (*cuda_export)(int *, uint64_t, size_t, int, unsigned long long);
	const char *(*hip_error_name)(int);
	int (*hsa_export)(uint64_t, size_t, int *, uint64_t *);
};

// A krp_gpu is one GPU. It has a context only in CUDA, and only while it is open.
struct krp_gpu {
	const struct krp_driver *driver;
	int device;
	void *context;
};

struct krp_gpu_info {
	char name[256], address[32];
	size_t memory;
	int has_gpudirect, has_dmabuf;
};

// krp_load_driver returns NULL, or a message that is valid until the process ends.
const char *krp_load_driver(struct krp_driver *driver, bool is_cuda);
const char *krp_gpu_error_name(const struct krp_driver *driver, int code);
int krp_gpu_start(const struct krp_driver *driver, int *version, int *count);
int krp_gpu_describe(const struct krp_driver *driver, int index, struct krp_gpu_info *info);
int krp_gpu_open(struct krp_gpu *gpu, int index);
int krp_gpu_close(const struct krp_gpu *gpu);

// Each of these first makes the GPU current, because a goroutine may be on another thread at each call.
int krp_gpu_alloc(const struct krp_gpu *gpu, uint64_t *address, size_t size);
int krp_gpu_free(const struct krp_gpu *gpu, uint64_t address);
int krp_gpu_copy(const struct krp_gpu *gpu, uint64_t address, void *staging, size_t size, bool inwards);
int krp_gpu_export(const struct krp_gpu *gpu, uint64_t address, size_t size, int *descriptor, uint64_t *offset);
