// A strict stand-in for libcuda.so.1. A context is current for one thread, and a dma-buf has whole pages of the host.
#define VISIBLE_DEVICES "CUDA_VISIBLE_DEVICES"
#include <stdatomic.h>
#include <unistd.h>
#include "common.h"

enum { GPU_DIRECT_RDMA_SUPPORTED = 116, DMA_BUF_SUPPORTED = 124, FIRST_WITH_DMA_BUF = 11070, MOST_GPUS = 8 };

// A context is the count of its users.
static atomic_int contexts[MOST_GPUS];
static __thread atomic_int *current;

static int ready(const char *function)
{
	modelgpu_called(function);
	return current && *current > 0 ? 0 : INVALID_CONTEXT;
}

static int version(void) { return setting("MODELNIC_CUDA_VERSION", 12080); }

int cuInit(unsigned flags) { return start(__func__) ?: flags ? INVALID_VALUE : 0; }
int cuDriverGetVersion(int *out) { *out = version(); return 0; }
int cuDeviceGetCount(int *count) { return count_devices(__func__, count); }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return check_device(__func__, ordinal); }
int cuDeviceGetName(char *name, int room, int device) { return print_about(__func__, device, name, room, "Stand-in NVIDIA GPU %d"); }
int cuDeviceGetPCIBusId(char *id, int room, int device) { return print_about(__func__, device, id, room, "0000:A%d:00.0"); }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = modelgpu_size(); return check_device(__func__, device); }

int cuGetErrorName(int code, const char **name)
{
	*name = error_name(code, (const char *[]){ "CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_INSUFFICIENT_DRIVER",
						   "CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE", "CUDA_ERROR_INVALID_CONTEXT" });
	return *name ? 0 : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
	bool is_known = attribute == GPU_DIRECT_RDMA_SUPPORTED || (attribute == DMA_BUF_SUPPORTED && version() >= FIRST_WITH_DMA_BUF);
	*value = setting("MODELNIC_GPUDIRECT", 1);
	return check_device(__func__, device) ?: is_known ? 0 : INVALID_VALUE;
}

// A new context needs memory of the GPU.
int cuDevicePrimaryCtxRetain(void **context, int device)
{
	int code = check_device(__func__, device) ?: !contexts[gpu_at(device)] && modelgpu_is_busy(gpu_at(device)) ? OUT_OF_MEMORY : 0;
	if (!code) {
		*context = &contexts[gpu_at(device)];
		contexts[gpu_at(device)]++;
	}
	return code;
}

int cuDevicePrimaryCtxRelease(int device) { return check_device(__func__, device) ?: contexts[gpu_at(device)]-- > 0 ? 0 : INVALID_CONTEXT; }
int cuCtxSetCurrent(void *context) { current = context; return context ? ready(__func__) : 0; }
int cuCtxSynchronize(void) { return ready(__func__); }
int cuMemAlloc_v2(uint64_t *addr, size_t length) { return ready(__func__) ?: modelgpu_alloc(current - contexts, addr, length); }
int cuMemFree_v2(uint64_t addr) { return ready(__func__) ?: modelgpu_free(addr); }
int cuMemsetD8_v2(uint64_t addr, unsigned char byte, size_t length) { return ready(__func__) ?: modelgpu_copy(addr, NULL, length, true, byte); }
int cuMemcpyHtoD_v2(uint64_t addr, void *from, size_t length) { return ready(__func__) ?: modelgpu_copy(addr, from, length, true, 0); }
int cuMemcpyDtoH_v2(void *to, uint64_t addr, size_t length) { return ready(__func__) ?: modelgpu_copy(addr, to, length, false, 0); }

int cuMemGetHandleForAddressRange(int *fd, uint64_t addr, size_t length, int type, unsigned long long flags)
{
	size_t page = sysconf(_SC_PAGESIZE);
	if (version() < FIRST_WITH_DMA_BUF || !setting("MODELNIC_GPUDIRECT", 1))
		return NOT_SUPPORTED;
	return ready(__func__) ?: addr % page || length % page || type != 1 || flags ? INVALID_VALUE : modelgpu_export(addr, length, fd);
}
