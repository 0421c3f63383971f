/* libmlx4's side of the differential test: one queue pair, and calls that mirror src/differential/peer.rs. */
#include <endian.h>
#include <stdbool.h>
#include <stdlib.h>

#include <infiniband/verbs.h>

#include "interpose.h"

#define PORT 1

struct setup {
	uint32_t transport, depth, send_pieces, receive_pieces, inline_limit, shared;
	uint32_t lid, service_level, global, hop_limit, traffic_class, flow_label;
	uint8_t gid[16];
};

struct request {
	uint64_t id, address, operand, compare;
	uint32_t opcode, flags, immediate, key, target, count;
	struct ibv_sge *pieces;
};

struct outcome {
	uint64_t id;
	uint32_t status, vendor_code, opcode, len, flags, immediate, qpn, lid, service_level, path_bits;
};

struct mirror {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_ah *ah;
};

/* Returns NULL with errno set, and then leaks: the test ends there. */
struct mirror *mirror_open(const struct tap *tap, const struct setup *setup)
{
	struct mirror *it = calloc(1, sizeof *it);
	struct ibv_srq_init_attr shared = { .attr = { setup->depth, setup->receive_pieces, 0 } };
	struct ibv_qp_init_attr_ex creation = {
		.cap = { setup->depth, setup->depth, setup->send_pieces, setup->receive_pieces, setup->inline_limit },
		.qp_type = setup->transport,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
	};
	struct ibv_ah_attr way = {
		.grh = { .flow_label = setup->flow_label, .hop_limit = setup->hop_limit, .traffic_class = setup->traffic_class },
		.dlid = setup->lid,
		.sl = setup->service_level,
		.is_global = setup->global,
		.port_num = PORT,
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = PORT };
	int rights = setup->transport == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;

	memcpy(way.grh.dgid.raw, setup->gid, sizeof setup->gid);
	if (!it || !(it->context = open_context(tap)) || !(it->pd = ibv_alloc_pd(it->context)) ||
	    !(it->cq = ibv_create_cq(it->context, 2 * setup->depth, NULL, NULL, 0)) ||
	    !(it->ah = ibv_create_ah(it->pd, &way)) ||
	    (setup->shared && !(it->srq = ibv_create_srq(it->pd, &shared))))
		return NULL;
	creation.pd = it->pd;
	creation.send_cq = creation.recv_cq = it->cq;
	creation.srq = it->srq;
	/* libmlx4 prepares its ring on leaving reset, and from then on posts in any state. */
	if (!(it->qp = ibv_create_qp_ex(it->context, &creation)) ||
	    ibv_modify_qp(it->qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights))
		return NULL;
	return it;
}

void mirror_close(struct mirror *it)
{
	ibv_destroy_qp(it->qp);
	if (it->srq)
		ibv_destroy_srq(it->srq);
	ibv_destroy_ah(it->ah);
	ibv_destroy_cq(it->cq);
	ibv_dealloc_pd(it->pd);
	ibv_close_device(it->context);
	free(it);
}

bool mirror_send(struct mirror *it, const struct request *request)
{
	struct ibv_send_wr *refused, wr = {
		.wr_id = request->id,
		.sg_list = request->pieces,
		.num_sge = request->count,
		.opcode = request->opcode,
		.send_flags = request->flags,
		.imm_data = htobe32(request->immediate),
		.wr.rdma = { request->address, request->key },
		.qp_type.xrc.remote_srqn = request->target,
	};

	if (wr.opcode == IBV_WR_SEND_WITH_INV)
		wr.invalidate_rkey = request->immediate;
	if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.compare_add = wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? request->operand : request->compare;
		wr.wr.atomic.swap = request->operand;
		wr.wr.atomic.rkey = request->key;
	}
	if (it->qp->qp_type == IBV_QPT_UD) {
		wr.wr.ud.ah = it->ah;
		wr.wr.ud.remote_qpn = request->target;
		wr.wr.ud.remote_qkey = request->key;
	}
	return !ibv_post_send(it->qp, &wr, &refused);
}

bool mirror_receive(struct mirror *it, const struct request *request)
{
	struct ibv_recv_wr *refused, wr = { .wr_id = request->id, .sg_list = request->pieces, .num_sge = request->count };

	return !(it->srq ? ibv_post_srq_recv(it->srq, &wr, &refused) : ibv_post_recv(it->qp, &wr, &refused));
}

/* Leaves zero in whatever a completion of this kind does not define. */
bool mirror_poll(struct mirror *it, struct outcome *out)
{
	struct ibv_wc wc = { 0 };

	if (ibv_poll_cq(it->cq, 1, &wc) != 1)
		return false;
	*out = (struct outcome){ wc.wr_id, wc.status, wc.vendor_err, .opcode = wc.opcode };
	if (wc.status == IBV_WC_SUCCESS && wc.opcode & IBV_WC_RECV) {
		out->len = wc.byte_len;
		out->flags = wc.wc_flags;
		out->immediate = wc.wc_flags & IBV_WC_WITH_INV ? wc.invalidated_rkey : be32toh(wc.imm_data);
		out->qpn = wc.src_qp;
		out->lid = wc.slid;
		out->service_level = wc.sl;
		out->path_bits = wc.dlid_path_bits;
	}
	return true;
}
