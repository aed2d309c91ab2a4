// The state and the identity of ports.
#include "model.h"
#include <net/if.h>

void raise_port_event(int port, enum ibv_event_type type)
{
	struct ibv_async_event event = { .element.port_num = 1, .event_type = type };
	for (int index = 0; index < MAX_OBJECTS; index++)
		if (nic->owners[CONTEXTS][index] && nic->contexts[index].port == port)
			post(nic->contexts[index].async, &event, sizeof event);
}

// read_switch_port reads a number from the head's sysfs. It gives 0 if the file cannot be read.
static long read_switch_port(int port, const char *file)
{
	char path[96], text[32] = "";
	sprintf(path, "/dev/shm/switch/class/net/node%02d-%d/%s", port / MAX_DEVICES, port % MAX_DEVICES, file);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	long number = read(fd, text, sizeof text - 1) > 0 ? strtol(text, NULL, 0) : 0;
	close(fd);
	return number;
}

// A veth has a carrier only if both of its ends are up. An InfiniBand port does not depend on its IPoIB interface.
enum ibv_port_state refresh_port(int number)
{
	struct port *port = &nic->ports[number];
	lock(&port->lock);
	bool has_link = is_ethernet() ? read_switch_port(number, "carrier") : read_switch_port(number, "flags") & IFF_UP;
	int state = port->down ? IBV_PORT_DOWN : port->stays_in_init ? IBV_PORT_INIT : has_link ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
	port->bridge = read_switch_port(number, "master/ifindex");
	int before = atomic_exchange(&port->state, state);
	unlock(&port->lock);
	if ((before == IBV_PORT_ACTIVE) != (state == IBV_PORT_ACTIVE))
		raise_port_event(number, state == IBV_PORT_ACTIVE ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
	return state;
}

// The switch process may not yet have seen that a port has come up, so a port that seems inactive is read again.
bool is_active(int port)
{
	return !nic->ports[port].removed && (nic->ports[port].state == IBV_PORT_ACTIVE || refresh_port(port) == IBV_PORT_ACTIVE);
}

uint16_t pkey_of(int port, int index)
{
	if (nic->ports[port].is_partitioned)
		return index ? 0x8001 : 0x7fff;
	return index ? 0 : 0xffff;
}

uint64_t guid_of(int port) { return in_cluster() ? 0x0200000300000000 + port : 1 + port; }

// The lab gives device R of node K the MAC address 02:00:00:00:R:K. On Ethernet the default GID is made from that address.
struct in6_addr default_gid(int port)
{
	struct in6_addr gid = { .s6_addr = { 0xfe, 0x80, [11] = 0xff, 0xfe, 0, port % MAX_DEVICES, port / MAX_DEVICES } };
	if (!is_ethernet())
		memcpy(gid.s6_addr + 8, &(uint64_t){ htobe64(guid_of(port)) }, 8);
	return gid;
}

int port_with_mac(const uint8_t *mac)
{
	bool is_known = memcmp(mac, "\2\0\0\0", 4) == 0 && mac[4] < nic->nics && mac[5] >= 1 && mac[5] <= nic->nodes;
	return is_known ? mac[5] * MAX_DEVICES + mac[4] : -1;
}
