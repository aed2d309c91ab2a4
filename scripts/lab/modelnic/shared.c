// The shared tables, and the mailboxes.
#include "model.h"
#include <stdarg.h>
#include <sys/un.h>

struct shared *nic;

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

uint32_t claim(atomic_int *first, size_t stride)
{
	for (int tries = 0; tries < MAX_OBJECTS; tries++) {
		uint32_t index = nic->serial++ % MAX_OBJECTS;
		if (index > 1 && !atomic_exchange((atomic_int *)((char *)first + index * stride), 1)) // QPs 0 and 1 are the subnet manager's and the connection manager's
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
