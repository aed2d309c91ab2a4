// The shared tables, and the mailboxes.
#include "model.h"
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/un.h>

struct shared *nic;
int this_node, this_process;

static void note_process(void) { this_process = getpid(); }

__attribute__((constructor)) static void attach(void)
{
	int fd = open(getenv("MODELNIC_STATE") ?: "", O_RDWR | O_CLOEXEC);
	if (ftruncate(fd, sizeof *nic) == 0)
		nic = mmap(NULL, sizeof *nic, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (!nic || nic == MAP_FAILED) {
		perror("modelnic: cannot map $MODELNIC_STATE");
		abort();
	}
	close(fd);
	note_process();
	pthread_atfork(NULL, NULL, note_process);
	struct stat namespace;
	if (in_cluster() && stat("/proc/self/ns/net", &namespace) == 0)
		for (int node = 1; node <= nic->nodes; node++)
			if (nic->namespaces[node] == namespace.st_ino)
				this_node = node;
}

int64_t now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

void sleep_until(int64_t time)
{
	struct timespec end = { time / (1000 * MILLISECOND), time % (1000 * MILLISECOND) };
	while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR)
		continue;
}

uint32_t random_number(void)
{
	uint32_t number;
	while (getrandom(&number, sizeof number, 0) != sizeof number)
		continue;
	return number;
}

int setting(const char *name, int otherwise)
{
	const char *text = getenv(name);
	return text ? atoi(text) : otherwise;
}

void trace(const char *format, ...)
{
	const char *path = getenv("MODELNIC_TRACE");
	FILE *file = path ? fopen(path, "ae") : NULL;
	if (!file)
		return;
	va_list args;
	va_start(args, format);
	vfprintf(file, format, args);
	va_end(args);
	fputc('\n', file);
	fclose(file);
}

// A process that has ended may not have been collected yet, so its state is checked too.
bool is_alive(int process)
{
	char path[32], text[512] = "";
	if (kill(process, 0) && errno == ESRCH)
		return false;
	sprintf(path, "/proc/%d/stat", process);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return true;
	char *name_end = read(fd, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
	close(fd);
	return !name_end || name_end[2] != 'Z';
}

// wait_for_lock takes the lock over if its holder has ended.
void wait_for_lock(atomic_int *held)
{
	for (unsigned tries = 1;; tries++) {
		int holder = *held;
		if ((!holder || (tries % 1024 == 0 && !is_alive(holder))) && atomic_compare_exchange_strong(held, &holder, this_process))
			return;
		sched_yield();
	}
}

static void abandon_qp(struct queue_pair *pair)
{
	struct cm_message message = { .event = { .id = pair->peer_id, .event = RDMA_CM_EVENT_DISCONNECTED } };
	pair->state = IBV_QPS_ERR;
	if (pair->peer_id)
		post(pair->peer_mailbox, &message, sizeof message);
}

void release_abandoned(void)
{
	int living[256] = {};
	for (enum table table = 0; table < TABLES; table++) {
		for (int index = 0; index < MAX_OBJECTS; index++) {
			int owner = nic->owners[table][index];
			if (!owner || living[owner % 256] == owner)
				continue;
			if (is_alive(owner)) {
				living[owner % 256] = owner;
			} else if (atomic_compare_exchange_strong(&nic->owners[table][index], &owner, this_process)) {
				if (table == QPS)
					abandon_qp(&nic->qps[index]);
				if (table == REGIONS)
					nic->regions[index].key = 0;
				if (table == BINDINGS)
					nic->binding_keys[index] = 0;
				release(table, index);
			}
		}
	}
}

uint32_t claim(enum table table)
{
	uint32_t limit = table == BINDINGS ? MAX_OBJECTS : object_limit(), first = nic->serial++;
	for (uint32_t tries = 0; tries < 2 * limit; tries++) {
		uint32_t index = (first + tries) % limit;
		if (tries == limit)
			release_abandoned();
		// QPs 0 and 1 belong to the subnet manager and the connection manager.
		if (index > 1 && atomic_compare_exchange_strong(&nic->owners[table][index], &(int){ 0 }, this_process))
			return index;
	}
	return 0;
}

// A mailbox is a socket file, which the hosts of every network namespace can reach.
static socklen_t address_of(struct sockaddr_un *addr, uint32_t mailbox)
{
	*addr = (struct sockaddr_un){ .sun_family = AF_UNIX };
	return sizeof addr->sun_family + 1 + sprintf(addr->sun_path, "/dev/shm/mailbox.%u", mailbox);
}

int open_mailbox(uint32_t *number)
{
	struct sockaddr_un addr;
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	*number = ++nic->serial;
	return bind(fd, (struct sockaddr *)&addr, address_of(&addr, *number)) ? -1 : fd;
}

void post(uint32_t mailbox, const void *message, size_t size)
{
	struct sockaddr_un addr;
	socklen_t length = address_of(&addr, mailbox);
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	while (sendto(fd, message, size, 0, (struct sockaddr *)&addr, length) < 0 && errno == EINTR)
		continue;
	close(fd);
}
