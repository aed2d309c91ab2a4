// The functions of libibverbs and librdmacm are called through one table, which library.go fills at run time.
// So the program starts on a host that lacks those libraries. Posting and polling go through the device's own
// context, and never through this table.
//
// To use another function, add it to one of the two lists, and give it a #define at the end of this file.
#pragma once
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

// The header wraps these two functions in macros that would link to the library.
#undef ibv_query_port
#undef ibv_reg_mr

// Each entry has a function and the version of its symbol. Every release of rdma-core has these.
#define KRP_REQUIRED_FUNCTIONS(X) \
	X(ibv_ack_async_event, "IBVERBS_1.1") \
	X(ibv_ack_cq_events, "IBVERBS_1.1") \
	X(ibv_alloc_pd, "IBVERBS_1.1") \
	X(ibv_close_device, "IBVERBS_1.1") \
	X(ibv_create_ah, "IBVERBS_1.1") \
	X(ibv_create_comp_channel, "IBVERBS_1.0") \
	X(ibv_create_cq, "IBVERBS_1.1") \
	X(ibv_create_qp, "IBVERBS_1.1") \
	X(ibv_create_srq, "IBVERBS_1.1") \
	X(ibv_dealloc_pd, "IBVERBS_1.1") \
	X(ibv_dereg_mr, "IBVERBS_1.1") \
	X(ibv_destroy_ah, "IBVERBS_1.1") \
	X(ibv_destroy_comp_channel, "IBVERBS_1.0") \
	X(ibv_destroy_cq, "IBVERBS_1.1") \
	X(ibv_destroy_qp, "IBVERBS_1.1") \
	X(ibv_destroy_srq, "IBVERBS_1.1") \
	X(ibv_event_type_str, "IBVERBS_1.1") \
	X(ibv_free_device_list, "IBVERBS_1.1") \
	X(ibv_get_async_event, "IBVERBS_1.1") \
	X(ibv_get_cq_event, "IBVERBS_1.1") \
	X(ibv_get_device_list, "IBVERBS_1.1") \
	X(ibv_get_device_name, "IBVERBS_1.1") \
	X(ibv_modify_qp, "IBVERBS_1.1") \
	X(ibv_modify_srq, "IBVERBS_1.1") \
	X(ibv_open_device, "IBVERBS_1.1") \
	X(ibv_query_device, "IBVERBS_1.1") \
	X(ibv_query_gid, "IBVERBS_1.1") \
	X(ibv_query_port, "IBVERBS_1.1") \
	X(ibv_reg_mr, "IBVERBS_1.1") \
	X(ibv_resize_cq, "IBVERBS_1.1") \
	X(ibv_wc_status_str, "IBVERBS_1.1") \
	X(rdma_accept, "RDMACM_1.0") \
	X(rdma_ack_cm_event, "RDMACM_1.0") \
	X(rdma_bind_addr, "RDMACM_1.0") \
	X(rdma_connect, "RDMACM_1.0") \
	X(rdma_create_event_channel, "RDMACM_1.0") \
	X(rdma_create_id, "RDMACM_1.0") \
	X(rdma_destroy_event_channel, "RDMACM_1.0") \
	X(rdma_destroy_id, "RDMACM_1.0") \
	X(rdma_disconnect, "RDMACM_1.0") \
	X(rdma_event_str, "RDMACM_1.0") \
	X(rdma_free_devices, "RDMACM_1.0") \
	X(rdma_get_cm_event, "RDMACM_1.0") \
	X(rdma_get_devices, "RDMACM_1.0") \
	X(rdma_listen, "RDMACM_1.0") \
	X(rdma_notify, "RDMACM_1.0") \
	X(rdma_reject, "RDMACM_1.0") \
	X(rdma_resolve_addr, "RDMACM_1.0") \
	X(rdma_resolve_route, "RDMACM_1.0") \
	X(rdma_set_option, "RDMACM_1.0")

// These are NULL if rdma-core is too old for them.
#define KRP_OPTIONAL_FUNCTIONS(X) \
	X(ibv_get_device_index, "IBVERBS_1.9") \
	X(ibv_reg_dmabuf_mr, "IBVERBS_1.12") \
	X(ibv_reg_mr_iova2, "IBVERBS_1.8") \
	X(rdma_establish, "RDMACM_1.2") \
	X(rdma_init_qp_attr, "RDMACM_1.2")

struct krp_library {
#define KRP_FIELD(name, version) typeof(name) *name##_pointer;
	KRP_REQUIRED_FUNCTIONS(KRP_FIELD)
	KRP_OPTIONAL_FUNCTIONS(KRP_FIELD)
};
extern struct krp_library krp_library;

// krp_load_library fills the table. It returns NULL, or a message that is valid until the process ends.
const char *krp_load_library(void);

#define ibv_ack_async_event (*krp_library.ibv_ack_async_event_pointer)
#define ibv_ack_cq_events (*krp_library.ibv_ack_cq_events_pointer)
#define ibv_alloc_pd (*krp_library.ibv_alloc_pd_pointer)
#define ibv_close_device (*krp_library.ibv_close_device_pointer)
#define ibv_create_ah (*krp_library.ibv_create_ah_pointer)
#define ibv_create_comp_channel (*krp_library.ibv_create_comp_channel_pointer)
#define ibv_create_cq (*krp_library.ibv_create_cq_pointer)
#define ibv_create_qp (*krp_library.ibv_create_qp_pointer)
#define ibv_create_srq (*krp_library.ibv_create_srq_pointer)
#define ibv_dealloc_pd (*krp_library.ibv_dealloc_pd_pointer)
#define ibv_dereg_mr (*krp_library.ibv_dereg_mr_pointer)
#define ibv_destroy_ah (*krp_library.ibv_destroy_ah_pointer)
#define ibv_destroy_comp_channel (*krp_library.ibv_destroy_comp_channel_pointer)
#define ibv_destroy_cq (*krp_library.ibv_destroy_cq_pointer)
#define ibv_destroy_qp (*krp_library.ibv_destroy_qp_pointer)
#define ibv_destroy_srq (*krp_library.ibv_destroy_srq_pointer)
#define ibv_event_type_str (*krp_library.ibv_event_type_str_pointer)
#define ibv_free_device_list (*krp_library.ibv_free_device_list_pointer)
#define ibv_get_async_event (*krp_library.ibv_get_async_event_pointer)
#define ibv_get_cq_event (*krp_library.ibv_get_cq_event_pointer)
#define ibv_get_device_index (*krp_library.ibv_get_device_index_pointer)
#define ibv_get_device_list (*krp_library.ibv_get_device_list_pointer)
#define ibv_get_device_name (*krp_library.ibv_get_device_name_pointer)
#define ibv_modify_qp (*krp_library.ibv_modify_qp_pointer)
#define ibv_modify_srq (*krp_library.ibv_modify_srq_pointer)
#define ibv_open_device (*krp_library.ibv_open_device_pointer)
#define ibv_query_device (*krp_library.ibv_query_device_pointer)
#define ibv_query_gid (*krp_library.ibv_query_gid_pointer)
#define ibv_query_port (*krp_library.ibv_query_port_pointer)
#define ibv_reg_dmabuf_mr (*krp_library.ibv_reg_dmabuf_mr_pointer)
#define ibv_reg_mr (*krp_library.ibv_reg_mr_pointer)
#define ibv_reg_mr_iova2 (*krp_library.ibv_reg_mr_iova2_pointer)
#define ibv_resize_cq (*krp_library.ibv_resize_cq_pointer)
#define ibv_wc_status_str (*krp_library.ibv_wc_status_str_pointer)
#define rdma_accept (*krp_library.rdma_accept_pointer)
#define rdma_ack_cm_event (*krp_library.rdma_ack_cm_event_pointer)
#define rdma_bind_addr (*krp_library.rdma_bind_addr_pointer)
#define rdma_connect (*krp_library.rdma_connect_pointer)
#define rdma_create_event_channel (*krp_library.rdma_create_event_channel_pointer)
#define rdma_create_id (*krp_library.rdma_create_id_pointer)
#define rdma_destroy_event_channel (*krp_library.rdma_destroy_event_channel_pointer)
#define rdma_destroy_id (*krp_library.rdma_destroy_id_pointer)
#define rdma_disconnect (*krp_library.rdma_disconnect_pointer)
#define rdma_establish (*krp_library.rdma_establish_pointer)
#define rdma_event_str (*krp_library.rdma_event_str_pointer)
#define rdma_free_devices (*krp_library.rdma_free_devices_pointer)
#define rdma_get_cm_event (*krp_library.rdma_get_cm_event_pointer)
#define rdma_get_devices (*krp_library.rdma_get_devices_pointer)
#define rdma_init_qp_attr (*krp_library.rdma_init_qp_attr_pointer)
#define rdma_listen (*krp_library.rdma_listen_pointer)
#define rdma_notify (*krp_library.rdma_notify_pointer)
#define rdma_reject (*krp_library.rdma_reject_pointer)
#define rdma_resolve_addr (*krp_library.rdma_resolve_addr_pointer)
#define rdma_resolve_route (*krp_library.rdma_resolve_route_pointer)
#define rdma_set_option (*krp_library.rdma_set_option_pointer)
