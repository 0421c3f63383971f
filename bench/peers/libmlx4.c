/*
 * The peer's side of the verbs benchmarks: the loops of src/verbs/ours.rs, as a careful C program
 * writes them. Work requests are built once, and a post fills in only what differs.
 */
#include <stdbool.h>
#include <stdlib.h>

#include <infiniband/verbs.h>

#include "interpose.h"

#define MAX_BATCH 32
#define PORT 1
#define FAILED UINT64_MAX

/* These mirror src/verbs/mod.rs. */
enum request { WRITE, INLINE, RECEIVE };
struct shape {
	uint32_t requests, depth, message, inline_limit;
	uint64_t iova;
};

struct peer {
	struct shape shape;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_cq_ex *extended;
	struct ibv_qp *qp;
	uint8_t *memory;
	struct ibv_sge *pieces, *inline_pieces;
	struct ibv_send_wr sends[MAX_BATCH];
	struct ibv_recv_wr receives[MAX_BATCH];
};

static bool create_cq(struct peer *peer, bool extended)
{
	struct ibv_cq_init_attr_ex attributes = {
		.cqe = 2 * peer->shape.depth,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
		.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};

	if (extended) {
		peer->extended = ibv_create_cq_ex(peer->context, &attributes);
		peer->cq = ibv_cq_ex_to_cq(peer->extended);
	} else {
		peer->cq = ibv_create_cq(peer->context, attributes.cqe, NULL, NULL, 0);
	}
	return peer->cq;
}

/* A queue pair that is connected to itself. */
static bool create_qp(struct peer *peer)
{
	struct ibv_qp_init_attr creation = {
		.send_cq = peer->cq,
		.recv_cq = peer->cq,
		.cap = { peer->shape.depth, peer->shape.depth, 1, 1, peer->shape.inline_limit },
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp_attr state = { .port_num = PORT, .path_mtu = IBV_MTU_4096 };
	const struct { enum ibv_qp_state to; int mask; } steps[] = {
		{ IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS },
		{ IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER },
		{ IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
			       IBV_QP_MAX_QP_RD_ATOMIC },
	};
	struct ibv_port_attr port;

	if (ibv_query_port(peer->context, PORT, &port) || !(peer->qp = ibv_create_qp(peer->pd, &creation)))
		return false;
	state.dest_qp_num = peer->qp->qp_num;
	state.ah_attr = (struct ibv_ah_attr){ .dlid = port.lid, .port_num = PORT };
	for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
		state.qp_state = steps[step].to;
		if (ibv_modify_qp(peer->qp, &state, IBV_QP_STATE | steps[step].mask))
			return false;
	}
	return true;
}

static bool create_pieces(struct peer *peer, const uint8_t *inline_data)
{
	const struct shape *shape = &peer->shape;
	size_t len = (size_t)shape->requests * shape->message;

	peer->memory = valloc(len);
	peer->pieces = calloc(2 * shape->requests, sizeof *peer->pieces);
	if (!peer->memory || !peer->pieces)
		return false;
	peer->mr = ibv_reg_mr_iova(peer->pd, peer->memory, len, shape->iova, IBV_ACCESS_LOCAL_WRITE);
	if (!peer->mr)
		return false;
	peer->inline_pieces = peer->pieces + shape->requests;
	for (size_t id = 0; id < shape->requests; id++) {
		size_t offset = id * shape->message;

		peer->pieces[id] = (struct ibv_sge){ shape->iova + offset, shape->message, peer->mr->lkey };
		peer->inline_pieces[id] = (struct ibv_sge){ (uintptr_t)inline_data + offset, shape->message, 0 };
	}
	return true;
}

/* Returns NULL with errno set, and then leaks: the benchmark ends there. */
struct peer *peer_open(const struct tap *tap, const struct shape *shape, const uint8_t *inline_data,
		       bool extended)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct peer *peer = calloc(1, sizeof *peer);

	if (!devices || !devices[0] || !peer)
		return NULL;
	peer->shape = *shape;
	interpose_next_open(tap);
	peer->context = ibv_open_device(devices[0]);
	ibv_free_device_list(devices);
	if (!peer->context || !(peer->pd = ibv_alloc_pd(peer->context)))
		return NULL;
	return create_pieces(peer, inline_data) && create_cq(peer, extended) && create_qp(peer) ? peer : NULL;
}

void peer_close(struct peer *peer)
{
	ibv_destroy_qp(peer->qp);
	ibv_destroy_cq(peer->cq);
	ibv_dereg_mr(peer->mr);
	ibv_dealloc_pd(peer->pd);
	interpose_forget(peer->context->cmd_fd);
	ibv_close_device(peer->context);
	free(peer->pieces);
	free(peer->memory);
	free(peer);
}

uint32_t peer_qp_number(const struct peer *peer)
{
	return peer->qp->qp_num;
}

/* Builds the lists that the timed calls post. */
void peer_prepare(struct peer *peer, enum request request, uint32_t batch, uint32_t rkey)
{
	for (uint32_t at = 0; at < batch; at++) {
		bool last = at + 1 == batch;

		peer->sends[at] = (struct ibv_send_wr){
			.next = last ? NULL : &peer->sends[at + 1],
			.num_sge = 1,
			.opcode = request == WRITE ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (request == INLINE ? IBV_SEND_INLINE : 0),
			.wr.rdma.rkey = rkey,
		};
		peer->receives[at] = (struct ibv_recv_wr){
			.next = last ? NULL : &peer->receives[at + 1],
			.num_sge = 1,
		};
	}
}

static inline bool post_batch(struct peer *peer, enum request request, uint32_t first, uint32_t batch,
			      const uint64_t *targets)
{
	struct ibv_send_wr *bad_send;
	struct ibv_recv_wr *bad_receive;

	for (uint32_t at = 0, id = first; at < batch; at++, id++) {
		if (request == RECEIVE) {
			peer->receives[at].wr_id = id;
			peer->receives[at].sg_list = &peer->pieces[id];
			continue;
		}
		peer->sends[at].wr_id = id;
		peer->sends[at].sg_list = request == INLINE ? &peer->inline_pieces[id] : &peer->pieces[id];
		if (request == WRITE)
			peer->sends[at].wr.rdma.remote_addr = targets[id];
	}
	return !(request == RECEIVE ? ibv_post_recv(peer->qp, peer->receives, &bad_receive) :
				      ibv_post_send(peer->qp, peer->sends, &bad_send));
}

static inline bool post_all(struct peer *peer, enum request request, uint32_t batch, const uint64_t *targets)
{
	for (uint32_t first = 0; first < peer->shape.requests; first += batch)
		if (!post_batch(peer, request, first, batch, targets))
			return false;
	return true;
}

/* Each kind of request gets a loop of its own, as it has on our side. */
#define SPECIALISED(request) \
	(batch == 1 ? post_all(peer, request, 1, targets) : post_all(peer, request, batch, targets))

__attribute__((flatten)) bool peer_post(struct peer *peer, enum request request, uint32_t batch,
					const uint64_t *targets)
{
	switch (request) {
	case WRITE:
		return SPECIALISED(WRITE);
	case INLINE:
		return SPECIALISED(INLINE);
	case RECEIVE:
		return SPECIALISED(RECEIVE);
	}
	return false;
}

/* Takes up to `batch` completions, and adds one more than each id to `sum`. */
static inline bool poll_batch(struct peer *peer, bool extended, uint32_t batch, uint64_t *sum)
{
	struct ibv_wc completions[MAX_BATCH];
	bool ok = true;

	if (extended) {
		struct ibv_poll_cq_attr attributes = {};
		struct ibv_cq_ex *cq = peer->extended;
		int error = ibv_start_poll(cq, &attributes);

		if (error)
			return error == ENOENT;
		do {
			ok &= cq->status == IBV_WC_SUCCESS;
			*sum += cq->wr_id + 1;
		} while (--batch && !ibv_next_poll(cq));
		ibv_end_poll(cq);
		return ok;
	}
	int count = ibv_poll_cq(peer->cq, batch, completions);

	for (int at = 0; at < count; at++) {
		ok &= completions[at].status == IBV_WC_SUCCESS;
		*sum += completions[at].wr_id + 1;
	}
	return ok && count >= 0;
}

/* With `targets`, a write is posted before each poll. */
static inline uint64_t poll_all(struct peer *peer, bool extended, uint32_t batch, const uint64_t *targets)
{
	uint64_t sum = 0;

	for (uint32_t first = 0; first < peer->shape.requests; first += batch)
		if ((targets && !post_batch(peer, WRITE, first, 1, targets)) ||
		    !poll_batch(peer, extended, batch, &sum))
			return FAILED;
	return sum;
}

__attribute__((flatten)) uint64_t peer_poll(struct peer *peer, uint32_t batch)
{
	if (batch == 1)
		return peer->extended ? poll_all(peer, true, 1, NULL) : poll_all(peer, false, 1, NULL);
	return peer->extended ? poll_all(peer, true, batch, NULL) : poll_all(peer, false, batch, NULL);
}

__attribute__((flatten, nonnull)) uint64_t peer_write_and_poll(struct peer *peer, const uint64_t *targets)
{
	return peer->extended ? poll_all(peer, true, 1, targets) : poll_all(peer, false, 1, targets);
}
