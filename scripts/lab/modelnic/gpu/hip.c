// A strict stand-in for libamdhip64.so. The real library takes GPU 0 on a thread that has chosen none, but this one refuses.
#define VISIBLE_DEVICES "ROCR_VISIBLE_DEVICES"
#include "common.h"

static __thread int current = -1;

static int ready(const char *function)
{
	modelgpu_called(function);
	return current < 0 ? INVALID_CONTEXT : 0;
}

int hipInit(unsigned flags) { return start(__func__) ?: flags ? INVALID_VALUE : 0; }
int hipDriverGetVersion(int *version) { *version = 60342134; return 0; }
int hipGetDeviceCount(int *count) { return count_devices(__func__, count); }
int hipDeviceGet(int *device, int ordinal) { *device = ordinal; return check_device(__func__, ordinal); }
int hipDeviceGetName(char *name, int room, int device) { return print_about(__func__, device, name, room, "Stand-in AMD GPU %d"); }
int hipDeviceGetPCIBusId(char *id, int room, int device) { return print_about(__func__, device, id, room, "0000:a%d:00.0"); }
int hipDeviceTotalMem(size_t *size, int device) { *size = modelgpu_size(); return check_device(__func__, device); }

const char *hipGetErrorName(int code)
{
	return error_name(code, (const char *[]){ "hipErrorInvalidValue", "hipErrorOutOfMemory", "hipErrorInsufficientDriver",
						  "hipErrorNoDevice", "hipErrorInvalidDevice", "hipErrorInvalidContext" }) ?: "hipErrorUnknown";
}

int hipSetDevice(int device) { current = gpu_at(device); return check_device(__func__, device); }
int hipDeviceSynchronize(void) { return ready(__func__); }
int hipMalloc(uint64_t *addr, size_t length) { return ready(__func__) ?: modelgpu_alloc(current, addr, length); }
int hipFree(uint64_t addr) { return ready(__func__) ?: modelgpu_free(addr); }
int hipMemsetD8(uint64_t addr, unsigned char byte, size_t length) { return ready(__func__) ?: modelgpu_copy(addr, NULL, length, true, byte); }
int hipMemcpyHtoD(uint64_t addr, void *from, size_t length) { return ready(__func__) ?: modelgpu_copy(addr, from, length, true, 0); }
int hipMemcpyDtoH(void *to, uint64_t addr, size_t length) { return ready(__func__) ?: modelgpu_copy(addr, to, length, false, 0); }

// The real function exports a whole allocation, and gives the place of the bytes in it. This one starts at their page.
int hsa_amd_portable_export_dmabuf(uint64_t addr, size_t length, int *fd, uint64_t *offset)
{
	*offset = addr % 4096;
	return ready(__func__) ?: modelgpu_export(addr - *offset, *offset + length, fd);
}
