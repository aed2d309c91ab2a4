// modelnic EVENT DEVICE makes something happen to a device, as its driver would report it.
#include "../model.h"
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

static int device;
static struct port *port;
static char root[32] = "/dev/shm"; // This folder has the host's made-up /sys/class.

static void die(const char *what)
{
	perror(what);
	exit(1);
}

static void tell_listeners(enum rdma_cm_event_type type)
{
	for (int index = 0; index < MAX_OBJECTS; index++) {
		struct binding *binding = &nic->bindings[index];
		struct cm_message message = { .event = { .id = binding->listener, .event = type } };
		if (nic->binding_keys[index] && binding->listener && binding->node == this_node && binding->device == device)
			post(binding->mailbox, &message, sizeof message);
	}
}

// move_folder moves a folder of the device out of sysfs, or back. The name has a %d for the device's number.
static void move_folder(const char *class, const char *name_format, bool present)
{
	char name[32], in_sysfs[128], aside[128];
	sprintf(name, name_format, device);
	sprintf(in_sysfs, "%s/class/%s/%s", root, class, name);
	sprintf(aside, "%s/removed/%s", root, name);
	rename(present ? aside : in_sysfs, present ? in_sysfs : aside);
}

static void set_present(bool present)
{
	port->generation++;
	port->removed = !present;
	if (in_cluster())
		move_folder("pci", "0000:3%d:00.0", present);
	move_folder("infiniband", "model%d", present);
}

static void write_file(const char *path_format, const char *text)
{
	char path[128];
	sprintf(path, path_format, root, device);
	FILE *file = fopen(path, "w");
	if (!file || fprintf(file, "%s\n", text) < 0 || fclose(file))
		die(path);
}

static void set_switch_port(bool up)
{
	struct ifreq request = {};
	snprintf(request.ifr_name, sizeof request.ifr_name, "node%02d-%d", (uint8_t)this_node, (uint8_t)device);
	if (setns(open("/dev/shm/head", O_RDONLY), CLONE_NEWNET))
		die("modelnic: cannot reach the switch");
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	if (ioctl(fd, SIOCGIFFLAGS, &request))
		die(request.ifr_name);
	request.ifr_flags = up ? request.ifr_flags | IFF_UP : request.ifr_flags & ~IFF_UP;
	if (ioctl(fd, SIOCSIFFLAGS, &request))
		die(request.ifr_name);
}

// In the cluster the interface of a port that is not active has no carrier, so the switch port follows the state.
static void set_state(enum ibv_port_state state)
{
	port->down = state == IBV_PORT_DOWN;
	port->stays_in_init = state == IBV_PORT_INIT;
	if (in_cluster()) {
		set_switch_port(state == IBV_PORT_ACTIVE);
		refresh_port(port_of(device));
	} else {
		raise_port_event(device, state == IBV_PORT_ACTIVE ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
	}
}

static bool apply(const char *event)
{
	if (strcmp(event, "down") == 0) {
		set_state(IBV_PORT_DOWN);
	} else if (strcmp(event, "up") == 0) {
		set_state(IBV_PORT_ACTIVE);
	} else if (strcmp(event, "remove") == 0) {
		set_present(false);
		raise_port_event(port_of(device), IBV_EVENT_DEVICE_FATAL);
		tell_listeners(RDMA_CM_EVENT_DEVICE_REMOVAL);
	} else if (strcmp(event, "add") == 0) {
		set_present(true);
	} else if (strcmp(event, "hide") == 0) { // as a container does that was given another device
		port->removed = true;
	} else if (strcmp(event, "failover") == 0) {
		tell_listeners(RDMA_CM_EVENT_ADDR_CHANGE);
	} else if (!in_cluster() || is_ethernet()) {
		return false;
	} else if (strcmp(event, "init") == 0) {
		set_state(IBV_PORT_INIT);
	} else if (strcmp(event, "needs-grh") == 0) {
		port->needs_grh = true;
	} else if (strcmp(event, "partition") == 0) {
		port->is_partitioned = true;
		write_file("%s/class/infiniband/model%d/ports/1/pkeys/0", "0x7fff");
		write_file("%s/class/infiniband/model%d/ports/1/pkeys/1", "0x8001");
		write_file("%s/class/net/model%d/pkey", "0x8001");
		raise_port_event(port_of(device), IBV_EVENT_PKEY_CHANGE);
	} else {
		return false;
	}
	return true;
}

static bool slow_down(struct part *part, const char *text)
{
	double gbps = text ? atof(text) : -1;
	if (!(gbps >= 0 && gbps <= 1000))
		return false;
	part->mbps = gbps * 1000 + 0.5;
	nic->insides[this_node].has_slow_part = true;
	return true;
}

// apply_inside is for the parts inside a host. number may be NULL.
static bool apply_inside(const char *event, const char *name, const char *number)
{
	struct inside *host = &nic->insides[this_node];
	unsigned n;
	bool is_gpu = sscanf(name, "gpu%u", &n) == 1 && n < MAX_DEVICES;
	if (strcmp(event, "slow") == 0) {
		if (is_gpu)
			return slow_down(&host->gpus[n].link, number);
		if (sscanf(name, "uplink%u", &n) == 1 && n < MAX_DEVICES / PER_SWITCH)
			return slow_down(&host->uplinks[n], number);
		if (sscanf(name, "switch%u", &n) == 1 && n < MAX_DEVICES / PER_SWITCH)
			return slow_down(&host->crossbars[n], number);
		return !in_cluster() && sscanf(name, "model%u", &n) == 1 && n < MAX_DEVICES && slow_down(&host->nics[n], number);
	}
	if (is_gpu && strcmp(event, "busy") == 0)
		host->gpus[n].is_busy = true;
	else if (is_gpu && strcmp(event, "garble") == 0)
		host->gpus[n].garbles = true;
	else if (is_gpu && strcmp(event, "mend") == 0)
		host->gpus[n] = (struct gpu){};
	else
		return false;
	return true;
}

static bool apply_with_number(const char *event, const char *text)
{
	char *end;
	double number = strtod(text, &end);
	if (!in_cluster() || end == text || *end || !(number >= 0 && number <= 1e9))
		return false;
	if (strcmp(event, "slow") == 0 && number >= 0.001 && number <= CLUSTER_GBPS)
		port->slow_mbps = number * 1000 + 0.5;
	else if (strcmp(event, "lose") == 0)
		port->loses_one_in = number;
	else if (strcmp(event, "drop-sl") == 0 && number <= 15 && !is_ethernet())
		port->dead_levels |= 1 << (int)number;
	else
		return false;
	return true;
}

static void refresh_all_ports(void)
{
	for (int node = 1; node <= nic->nodes; node++)
		for (int rail = 0; rail < nic->nics; rail++)
			refresh_port(node * MAX_DEVICES + rail);
}

// run_switch records the cluster's nodes, and stays in the background until the lab ends.
// It reports changes of the cables to the ports, and frees what killed processes have left.
static void run_switch(int nodes, int nics)
{
	for (int node = 1; node <= nodes; node++) {
		char path[32];
		struct stat namespace;
		sprintf(path, "/run/netns/node%02d", node);
		if (stat(path, &namespace))
			die(path);
		nic->namespaces[node] = namespace.st_ino;
	}
	nic->nodes = nodes;
	nic->nics = nics;
	struct sockaddr_nl links = { .nl_family = AF_NETLINK, .nl_groups = RTMGRP_LINK };
	int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK, NETLINK_ROUTE);
	if (bind(fd, (struct sockaddr *)&links, sizeof links))
		die("modelnic: cannot watch the links");
	refresh_all_ports();
	if (daemon(0, 0))
		die("modelnic: cannot start the switch");
	for (char event;;) {
		poll(&(struct pollfd){ fd, POLLIN }, 1, 100);
		while (recv(fd, &event, 1, 0) > 0)
			continue;
		refresh_all_ports();
		release_abandoned();
	}
}

int main(int count, char **words)
{
	if (count == 4 && strcmp(words[1], "start-switch") == 0 && !in_cluster())
		run_switch(atoi(words[2]), atoi(words[3]));
	if ((count == 3 || count == 4) && apply_inside(words[1], words[2], words[3]))
		return 0;
	int devices = !in_cluster() ? MAX_DEVICES : this_node ? nic->nics : 0;
	if (count >= 3 && sscanf(words[2], "model%d", &device) == 1 && device >= 0 && device < devices) {
		port = &nic->ports[port_of(device)];
		if (in_cluster())
			sprintf(root, "/dev/shm/node%02d", this_node);
		if (count == 3 ? apply(words[1]) : count == 4 && apply_with_number(words[1], words[3]))
			return 0;
	}
	fputs("usage: modelnic down|up|remove|add|hide|failover DEVICE\n"
	      "inside a host: modelnic slow DEVICE|gpuN|uplinkN|switchN GBPS | busy|garble|mend gpuN\n"
	      "on a node of the cluster: modelnic slow DEVICE GBPS | lose DEVICE N\n"
	      "on a node with InfiniBand: modelnic init|needs-grh|partition DEVICE | drop-sl DEVICE SL\n", stderr);
	return 2;
}
