//go:build ibverbs

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "driver.h"

// These numbers are those of cuda.h.
enum { GPU_DIRECT_RDMA_SUPPORTED = 116, DMA_BUF_SUPPORTED = 124, HANDLE_TYPE_DMA_BUF = 1 };

static const char *load_error(void) { return strdup(dlerror() ?: "a function is missing") ?: "out of memory"; }

// A host that has only the driver may lack the name that has no version. A library is never closed.
static void *open_hip(void)
{
	const char *names[] = {
		"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so",
	};
	void *library = NULL;
	for (size_t i = 0; i < sizeof names / sizeof *names && !library; i++)
		library = dlopen(names[i], RTLD_NOW);
	return library;
}

const char *krp_load_driver(struct krp_driver *driver, bool is_cuda)
{
	void *library = is_cuda ? dlopen("libcuda.so.1", RTLD_NOW) : open_hip();
	if (!library)
		return load_error();
	const char *symbol;
#define KRP_GPU_FIND(field, arguments, cuda, hip) \
	symbol = is_cuda ? cuda : hip; \
	if (symbol && !(driver->field = dlsym(library, symbol))) \
		return load_error();
	KRP_GPU_FUNCTIONS(KRP_GPU_FIND)
	if (is_cuda) {
		driver->cuda_error_name = dlsym(library, "cuGetErrorName");
		driver->cuda_export = dlsym(library, "cuMemGetHandleForAddressRange");
	} else {
		driver->hip_error_name = dlsym(library, "hipGetErrorName");
		driver->hsa_export = dlsym(library, "hsa_amd_portable_export_dmabuf"); // It is in a library that HIP depends on.
	}
	return NULL;
}

const char *krp_gpu_error_name(const struct krp_driver *driver, int code)
{
	const char *name = NULL;
	if (driver->cuda_error_name)
		driver->cuda_error_name(code, &name);
	else if (driver->hip_error_name)
		name = driver->hip_error_name(code);
	return name ?: "an unknown error";
}

int krp_gpu_start(const struct krp_driver *driver, int *version, int *count)
{
	return driver->init(0) ?: driver->version(version) ?: driver->count(count);
}

int krp_gpu_describe(const struct krp_driver *driver, int index, struct krp_gpu_info *info)
{
	int device;
	int code = driver->get(&device, index) ?: driver->name(info->name, sizeof info->name - 1, device) ?:
		   driver->address(info->address, sizeof info->address - 1, device) ?: driver->memory(&info->memory, device);
	// A driver that is too old to know an attribute refuses it. Such a driver has no dma-buf, but may have peer memory.
	if (code || !driver->attribute || driver->attribute(&info->has_gpudirect, GPU_DIRECT_RDMA_SUPPORTED, device))
		info->has_gpudirect = 1;
	if (code || !driver->cuda_export || driver->attribute(&info->has_dmabuf, DMA_BUF_SUPPORTED, device))
		info->has_dmabuf = driver->hsa_export != NULL;
	return code;
}

int krp_gpu_open(struct krp_gpu *gpu, int index)
{
	const struct krp_driver *driver = gpu->driver;
	return driver->get(&gpu->device, index) ?: driver->retain ? driver->retain(&gpu->context, gpu->device) : 0;
}

int krp_gpu_close(const struct krp_gpu *gpu) { return gpu->context ? gpu->driver->release(gpu->device) : 0; }

static int enter(const struct krp_gpu *gpu)
{
	return gpu->context ? gpu->driver->set_context(gpu->context) : gpu->driver->set_device(gpu->device);
}

int krp_gpu_alloc(const struct krp_gpu *gpu, uint64_t *address, size_t size)
{
	const struct krp_driver *driver = gpu->driver;
	int code = enter(gpu) ?: driver->alloc(address, size);
	if (code)
		return code;
	// A peer may read this memory, so nothing of an earlier job may be left in it.
	code = driver->fill(*address, 0, size) ?: driver->synchronize();
	if (code)
		driver->free(*address);
	return code;
}

int krp_gpu_free(const struct krp_gpu *gpu, uint64_t address) { return enter(gpu) ?: gpu->driver->free(address); }

// A copy from ordinary host memory may return before its data is in the GPU.
int krp_gpu_copy(const struct krp_gpu *gpu, uint64_t address, void *staging, size_t size, bool inwards)
{
	const struct krp_driver *driver = gpu->driver;
	return enter(gpu) ?: inwards ? driver->copy_in(address, staging, size) ?: driver->synchronize() : driver->copy_out(staging, address, size);
}

// CUDA exports only whole pages of the host.
int krp_gpu_export(const struct krp_gpu *gpu, uint64_t address, size_t size, int *descriptor, uint64_t *offset)
{
	if (gpu->driver->hsa_export)
		return enter(gpu) ?: gpu->driver->hsa_export(address, size, descriptor, offset);
	uint64_t page = sysconf(_SC_PAGESIZE);
	*offset = address % page;
	size = (*offset + size + page - 1) / page * page;
	return enter(gpu) ?: gpu->driver->cuda_export(descriptor, address - *offset, size, HANDLE_TYPE_DMA_BUF, 0);
}

// mlx5 would have the CPU copy a small receive to its place, unless this variable is 0 when the QP is made. The variable is
// made here, before there are threads, because only changing it is safe beside their getenv. 1 is the driver's default.
__attribute__((constructor)) static void krp_declare_scatter(void) { setenv("MLX5_SCATTER_TO_CQE", "1", 0); }
