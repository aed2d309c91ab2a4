// modelnic EVENT DEVICE makes something happen to a device, as its driver would report it.
#include "../model.h"

static void raise_async(int device, enum ibv_event_type type)
{
	struct ibv_async_event event = { .element.port_num = 1, .event_type = type };
	for (struct open_context *context = nic->contexts; context < nic->contexts + MAX_OBJECTS; context++)
		if (context->used && context->device == device)
			post(context->async, &event, sizeof event);
}

static void tell_listeners(int device, enum rdma_cm_event_type type)
{
	for (int family = 0; family < 4; family++) {
		for (struct binding *binding = nic->bindings[family]; binding < nic->bindings[family] + 65536; binding++) {
			struct cm_message message = { .event = { .id = binding->listener, .event = type } };
			if (binding->listener && binding->device == device)
				post(binding->mailbox, &message, sizeof message);
		}
	}
}

// set_present also moves the device's folder out of sysfs, or back.
static void set_present(int device, bool present)
{
	char in_sysfs[64], aside[64];
	sprintf(in_sysfs, "/dev/shm/class/infiniband/model%d", device);
	sprintf(aside, "/dev/shm/removed/model%d", device);
	nic->devices[device].generation++;
	nic->devices[device].removed = !present;
	rename(present ? aside : in_sysfs, present ? in_sysfs : aside);
}

int main(int count, char **words)
{
	int device;
	bool has_device = count == 3 && sscanf(words[2], "model%d", &device) == 1 && device >= 0 && device < MAX_DEVICES;
	const char *event = has_device ? words[1] : "";
	if (strcmp(event, "down") == 0) {
		nic->devices[device].down = true;
		raise_async(device, IBV_EVENT_PORT_ERR);
	} else if (strcmp(event, "up") == 0) {
		nic->devices[device].down = false;
		raise_async(device, IBV_EVENT_PORT_ACTIVE);
	} else if (strcmp(event, "remove") == 0) {
		set_present(device, false);
		raise_async(device, IBV_EVENT_DEVICE_FATAL);
		tell_listeners(device, RDMA_CM_EVENT_DEVICE_REMOVAL);
	} else if (strcmp(event, "add") == 0) {
		set_present(device, true);
	} else if (strcmp(event, "hide") == 0) { // as a container does that was given another device
		nic->devices[device].removed = true;
	} else if (strcmp(event, "failover") == 0) {
		tell_listeners(device, RDMA_CM_EVENT_ADDR_CHANGE);
	} else {
		fputs("usage: modelnic down|up|remove|add|hide|failover DEVICE\n", stderr);
		return 2;
	}
	return 0;
}
