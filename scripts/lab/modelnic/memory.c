// Regions and windows. Registering moves pages into a file of the process's, each at the offset that
// is its address, so that other processes can map them.
#include "model.h"
#include "gpu/memory.h"
#include <pthread.h>
#include <sys/syscall.h>

#undef ibv_reg_mr

enum { TAG_BITS = 8, PAGE = 4096 };

// A view is where this process has the memory of a region.
struct view {
	_Atomic uint64_t serial;
	uintptr_t offset; // from the owner's addresses
	void *mapping;
	size_t size;
};

int pages;
static struct view views[MAX_OBJECTS];
static pthread_mutex_t mapping = PTHREAD_MUTEX_INITIALIZER;

// It is there from the start, so that no test takes it for a leak.
__attribute__((constructor)) static void open_pages(void) { pages = memfd_create("modelnic", MFD_CLOEXEC); }

static uint32_t index_of(uint32_t key) { return (key >> TAG_BITS) % MAX_OBJECTS; }

static void trace_numa_policy(void *addr)
{
	enum { OF_THE_ADDRESS = 2 };
	unsigned long nodes[16] = {};
	int mode = 0;
	syscall(SYS_get_mempolicy, &mode, nodes, 8 * sizeof nodes, addr, OF_THE_ADDRESS);
	trace("register policy=%d nodes=%#lx", mode, nodes[0]);
}

static void share(uintptr_t addr, size_t length)
{
	uintptr_t first = addr & -PAGE, size = (addr + length - first + PAGE - 1) & -PAGE;
	if (ftruncate(pages, 1l << 48) || pwrite(pages, (void *)first, size, first) != (ssize_t)size)
		abort();
	if (mmap((void *)first, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages, first) == MAP_FAILED)
		abort();
}

// set_view needs the lock.
static void set_view(struct view *view, uint64_t serial, uintptr_t offset, void *memory, size_t size)
{
	if (view->mapping)
		munmap(view->mapping, view->size);
	view->offset = offset;
	view->mapping = memory;
	view->size = size;
	view->serial = serial;
}

// The memory of a GPU is in the file already, and its own process reaches it through a view, as other processes do.
static struct ibv_mr *make_region(struct ibv_pd *pd, void *addr, size_t length, unsigned access, int gpu)
{
	uint32_t index = claim(REGIONS), serial = ++nic->serial, key = index << TAG_BITS | (uint8_t)serial;
	if (!index)
		return fail_with(ENOMEM);
	if (!gpu) {
		trace_numa_policy(addr);
		pthread_mutex_lock(&mapping);
		share((uintptr_t)addr, length);
		set_view(&views[index], serial, 0, NULL, 0);
		pthread_mutex_unlock(&mapping);
	}
	if (getenv("MODELNIC_REPORT"))
		fprintf(stderr, "modelnic: region bytes=%zu relaxed=%d\n", length, !!(access & IBV_ACCESS_RELAXED_ORDERING));
	nic->regions[index] = (struct region){
		.pid = getpid(), .fd = pages, .key = key, .pd = pd->handle, .access = access,
		.addr = (uintptr_t)addr, .length = length, .parent = index, .serial = serial, .gpu = gpu,
	};
	return MAKE(struct ibv_mr, .context = pd->context, .pd = pd, .addr = addr, .length = length, .handle = index, .lkey = key, .rkey = key);
}

static bool has_peer_memory(void)
{
	return access("/sys/module/nvidia_peermem/version", F_OK) == 0 || access("/sys/kernel/mm/memory_peers/amdkfd", F_OK) == 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
	int gpu = find_gpu_memory((uintptr_t)addr, length);
	if (gpu && (!has_peer_memory() || !setting("MODELNIC_GPUDIRECT", 1)))
		return fail_with(EFAULT);
	if (gpu)
		trace("register gpu=%d by=peer-memory", gpu - 1);
	return make_region(pd, addr, length, access, gpu);
}

// The model takes only an iova that is the memory's own address.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	struct dmabuf exported;
	if (!setting("MODELNIC_DMABUF", 1))
		return fail_with(EOPNOTSUPP);
	if (pread(fd, &exported, sizeof exported, 0) != sizeof exported)
		return fail_with(EBADF);
	int gpu = find_gpu_memory(iova, length);
	if (!gpu || offset + length > exported.length || iova != exported.addr + offset)
		return fail_with(EINVAL);
	trace("register gpu=%d by=dma-buf", gpu - 1);
	return make_region(pd, (void *)iova, length, access, gpu);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct region *region = &nic->regions[mr->handle];
	if (region->windows)
		return EBUSY;
	region->key = 0;
	release(REGIONS, mr->handle);
	free(mr);
	return 0;
}

static bool map_view(struct view *view, const struct region *region)
{
	char path[64];
	uint64_t first = region->addr & -PAGE, size = region->addr + region->length - first;
	sprintf(path, "/proc/%d/fd/%d", region->pid, region->fd);
	pthread_mutex_lock(&mapping);
	if (view->serial != region->serial) {
		int fd = open(path, O_RDWR | O_CLOEXEC);
		char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, first);
		close(fd);
		if (memory != MAP_FAILED)
			set_view(view, region->serial, (uintptr_t)memory - first, memory, size);
	}
	pthread_mutex_unlock(&mapping);
	return view->serial == region->serial;
}

static bool covers(const struct region *region, uint64_t addr, uint64_t length)
{
	return addr >= region->addr && length <= region->length && addr - region->addr <= region->length - length;
}

char *reach(uint32_t qp, uint32_t key, uint64_t addr, uint64_t length, uint32_t access)
{
	struct region *region = &nic->regions[index_of(key)];
	if (region->key != key || region->pd != nic->qps[qp].pd || !covers(region, addr, length) || access & ~region->access)
		return NULL;
	if (region->is_window && region->qp != qp)
		return NULL;
	struct view *view = &views[region->parent];
	if (view->serial != region->serial && !map_view(view, &nic->regions[region->parent]))
		return NULL;
	return (char *)(addr + view->offset);
}

char *local_view(uint32_t key, uint64_t addr) { return (char *)(addr + views[nic->regions[index_of(key)].parent].offset); }

int gpu_of(uint32_t key) { return nic->regions[nic->regions[index_of(key)].parent].gpu; }

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	uint32_t index = claim(REGIONS);
	if (!index)
		return fail_with(ENOMEM);
	nic->regions[index] = (struct region){ .pd = pd->handle, .is_window = true };
	return MAKE(struct ibv_mw, .context = pd->context, .pd = pd, .rkey = index << TAG_BITS, .handle = index, .type = type);
}

static void unbind(struct region *window)
{
	if (window->qp)
		nic->regions[window->parent].windows--;
	window->key = window->qp = 0;
}

int dealloc_mw(struct ibv_mw *mw)
{
	unbind(&nic->regions[mw->handle]);
	release(REGIONS, mw->handle);
	free(mw);
	return 0;
}

bool bind_window(uint32_t qp, const struct ibv_send_wr *wr)
{
	const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
	struct region *window = &nic->regions[wr->bind_mw.mw->handle], *parent = &nic->regions[info->mr->handle];
	if (window->qp || !(parent->access & IBV_ACCESS_MW_BIND) || !covers(parent, info->addr, info->length))
		return false;
	parent->windows++;
	*window = (struct region){
		.key = wr->bind_mw.rkey, .pd = window->pd, .access = info->mw_access_flags, .addr = info->addr,
		.length = info->length, .is_window = true, .parent = info->mr->handle, .qp = qp, .serial = parent->serial,
	};
	return true;
}

bool invalidate(uint32_t qp, uint32_t key)
{
	struct region *window = &nic->regions[index_of(key)];
	if (!window->is_window || window->pd != nic->qps[qp].pd || (window->qp && window->key != key))
		return false;
	unbind(window);
	return true;
}
