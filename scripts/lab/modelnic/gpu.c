// The memory of the stand-in GPUs, and the slow parts inside a host.
//
// An allocation is a range of addresses that the CPU may not touch. Its bytes are in the process's file of pages.
#include "model.h"
#include "gpu/memory.h"
#include <pthread.h>

enum { MOST_ALLOCATIONS = 4096, GPU_PAGE = 64 << 10, LEFT_BY_A_JOB = 1 << 10 };

static struct allocation {
	uint64_t addr, length;
	int gpu;
} allocations[MOST_ALLOCATIONS];
static atomic_int allocation_count;
static pthread_mutex_t allocating = PTHREAD_MUTEX_INITIALIZER;

static uint64_t whole_pages(uint64_t length) { return (length + GPU_PAGE - 1) / GPU_PAGE * GPU_PAGE; }

void modelgpu_called(const char *function) { trace("gpu call %s", function); }

int modelgpu_visible(const char *variable, int ordinal)
{
	const char *list = getenv(variable);
	int gpu = ordinal;
	for (char *end; list && ordinal >= 0; ordinal--, list = end + (*end == ',')) {
		gpu = strtol(list, &end, 10);
		if (end == list)
			return -1;
	}
	return gpu >= 0 && gpu < setting("MODELNIC_GPUS", 0) ? gpu : -1;
}

size_t modelgpu_size(void) { return (size_t)setting("MODELNIC_GPU_MIB", 1024) << 20; }

bool modelgpu_is_busy(int gpu) { return nic->insides[this_node].gpus[gpu].is_busy; }

int find_gpu_memory(uint64_t addr, size_t length)
{
	int gpu = 0;
	if (!allocation_count)
		return 0;
	pthread_mutex_lock(&allocating);
	for (struct allocation *a = allocations; a < allocations + allocation_count; a++)
		if (addr >= a->addr && addr + length <= a->addr + a->length)
			gpu = a->gpu + 1;
	pthread_mutex_unlock(&allocating);
	return gpu;
}

// New memory is not zero, as on a real GPU.
int modelgpu_alloc(int gpu, uint64_t *addr, size_t length)
{
	uint64_t used = whole_pages(length);
	pthread_mutex_lock(&allocating);
	for (struct allocation *a = allocations; a < allocations + allocation_count; a++)
		used += a->gpu == gpu ? whole_pages(a->length) : 0;
	bool fits = length && used <= modelgpu_size() && !modelgpu_is_busy(gpu) && allocation_count < MOST_ALLOCATIONS;
	char *start = fits ? mmap(NULL, whole_pages(length), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) : MAP_FAILED;
	if (start != MAP_FAILED) {
		*addr = (uintptr_t)start;
		allocations[allocation_count] = (struct allocation){ *addr, length, gpu };
		allocation_count++;
	}
	pthread_mutex_unlock(&allocating);
	if (start == MAP_FAILED)
		return length ? OUT_OF_MEMORY : INVALID_VALUE;
	if (ftruncate(pages, 1l << 48))
		abort();
	return modelgpu_copy(*addr, NULL, length < LEFT_BY_A_JOB ? length : LEFT_BY_A_JOB, true, 0xdb);
}

int modelgpu_free(uint64_t addr)
{
	int code = INVALID_VALUE;
	pthread_mutex_lock(&allocating);
	for (struct allocation *a = allocations; code && a < allocations + allocation_count; a++) {
		if (a->addr == addr) {
			fallocate(pages, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, addr, whole_pages(a->length));
			munmap((void *)addr, whole_pages(a->length));
			*a = allocations[--allocation_count];
			code = 0;
		}
	}
	pthread_mutex_unlock(&allocating);
	return code;
}

int modelgpu_copy(uint64_t addr, void *host, size_t length, bool inwards, unsigned char byte)
{
	if (!find_gpu_memory(addr, length))
		return INVALID_VALUE;
	void *filler = host ? NULL : memset(malloc(length), byte, length);
	ssize_t moved = inwards ? pwrite(pages, host ?: filler, length, addr) : pread(pages, host, length, addr);
	free(filler);
	return moved == (ssize_t)length ? 0 : INVALID_VALUE;
}

int modelgpu_export(uint64_t addr, size_t length, int *fd)
{
	struct dmabuf exported = { addr, length };
	if (!find_gpu_memory(addr, length))
		return INVALID_VALUE;
	*fd = memfd_create("dmabuf", MFD_CLOEXEC);
	return write(*fd, &exported, sizeof exported) == sizeof exported ? 0 : OUT_OF_MEMORY;
}

// occupy returns the time at which a part will have moved the data. A sleep that has overrun is made up for.
static int64_t occupy(struct part *part, uint32_t length)
{
	enum { MOST_BEHIND = MILLISECOND };
	if (!part->mbps)
		return 0;
	int64_t earliest = now() - MOST_BEHIND, start = part->until, end;
	do
		end = (start > earliest ? start : earliest) + (int64_t)length * 8 * MICROSECOND / part->mbps;
	while (!atomic_compare_exchange_weak(&part->until, &start, end));
	return end;
}

void pace_inside(int port, int gpu, uint32_t length, bool counts_nic)
{
	struct inside *host = &nic->insides[port / MAX_DEVICES];
	int device = port % MAX_DEVICES, own = device / PER_SWITCH, other = (gpu - 1) / PER_SWITCH;
	int64_t ends[] = {
		counts_nic ? occupy(&host->nics[device], length) : 0,
		gpu ? occupy(&host->gpus[gpu - 1].link, length) : 0,
		occupy(gpu && other == own ? &host->crossbars[own] : &host->uplinks[own], length),
		gpu && other != own ? occupy(&host->uplinks[other], length) : 0,
	};
	for (size_t i = 0; i < sizeof ends / sizeof *ends; i++)
		if (ends[i] > now())
			sleep_until(ends[i]);
}
