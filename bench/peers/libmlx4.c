/*
 * The peer's side of the verbs benchmarks: the loops of src/verbs/ours.rs, as a careful C program
 * writes them. Work requests are built once, and a post fills in only what differs.
 */
#include <endian.h>
#include <stdbool.h>
#include <stdlib.h>

#include <infiniband/verbs.h>

#include "interpose.h"

#define MAX_BATCH 200
#define MAX_PIECES 16
#define POLL_BATCH 32
#define PORT 1
#define QKEY 0x11111111
#define FAILED UINT64_MAX

/* These mirror src/verbs/plan.rs. */
enum request { WRITE, INLINE, RECEIVE, SEND, READ, DATAGRAM, SHARED, IMMEDIATE, ADD };
struct shape {
	uint32_t requests, depth, message, inline_limit, pieces, qps, destinations;
	bool shared, fresh_lists;
	uint64_t iova;
};
struct step {
	enum request request;
	uint16_t qp;
	bool signalled;
	uint64_t target;
};

struct peer {
	struct shape shape;
	struct ibv_context *context;
	bool owns_context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_cq_ex *extended;
	/* `qp` is the first of `qps`. */
	struct ibv_qp *qp, **qps;
	struct ibv_srq *srq;
	struct destination { struct ibv_ah *handle; uint32_t qp; } *destinations;
	uint8_t *memory;
	struct ibv_sge *pieces, *inline_pieces;
	uint32_t rkey;
	struct ibv_sge fresh_list[MAX_PIECES];
	struct ibv_send_wr sends[MAX_BATCH];
	struct ibv_recv_wr receives[MAX_BATCH];
};

static bool create_cq(struct peer *peer, bool extended)
{
	struct ibv_cq_init_attr_ex attributes = {
		.cqe = 2 * peer->shape.depth * peer->shape.qps,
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

/* A queue pair that is ready to send: for datagrams, or else connected to itself. */
static struct ibv_qp *create_qp(struct peer *peer, uint16_t lid)
{
	const struct shape *shape = &peer->shape;
	struct ibv_qp_init_attr creation = {
		.send_cq = peer->cq,
		.recv_cq = peer->cq,
		.cap = { shape->depth, shape->depth, shape->pieces, 1, shape->inline_limit },
		.srq = peer->srq,
		.qp_type = shape->destinations ? IBV_QPT_UD : IBV_QPT_RC,
	};
	struct ibv_qp_attr state = { .port_num = PORT, .path_mtu = IBV_MTU_4096, .qkey = QKEY };
	const struct { enum ibv_qp_state to; int datagram, connected; } steps[] = {
		{ IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
		  IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS },
		{ IBV_QPS_RTR, 0,
		  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER },
		{ IBV_QPS_RTS, IBV_QP_SQ_PSN,
		  IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
			  IBV_QP_MAX_QP_RD_ATOMIC },
	};
	struct ibv_qp *qp = ibv_create_qp(peer->pd, &creation);

	if (!qp)
		return NULL;
	state.dest_qp_num = qp->qp_num;
	state.ah_attr = (struct ibv_ah_attr){ .dlid = lid, .port_num = PORT };
	for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
		int mask = shape->destinations ? steps[step].datagram : steps[step].connected;

		state.qp_state = steps[step].to;
		if (ibv_modify_qp(qp, &state, IBV_QP_STATE | mask))
			return NULL;
	}
	return qp;
}

static bool create_qps(struct peer *peer)
{
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = peer->shape.depth, .max_sge = 1 } };
	struct ibv_port_attr port;

	if (peer->shape.shared && !(peer->srq = ibv_create_srq(peer->pd, &shared)))
		return false;
	peer->qps = calloc(peer->shape.qps, sizeof *peer->qps);
	if (!peer->qps || ibv_query_port(peer->context, PORT, &port))
		return false;
	for (size_t at = 0; at < peer->shape.qps; at++)
		if (!(peer->qps[at] = create_qp(peer, port.lid)))
			return false;
	peer->qp = peer->qps[0];
	return true;
}

static bool create_destinations(struct peer *peer)
{
	peer->destinations = calloc(peer->shape.destinations, sizeof *peer->destinations);
	for (uint32_t nth = 0; nth < peer->shape.destinations; nth++) {
		struct ibv_ah_attr address = { .dlid = nth + 1, .port_num = PORT };

		if (!peer->destinations || !(peer->destinations[nth].handle = ibv_create_ah(peer->pd, &address)))
			return false;
		peer->destinations[nth].qp = nth + 2;
	}
	return true;
}

static bool create_pieces(struct peer *peer, const uint8_t *inline_data)
{
	const struct shape *shape = &peer->shape;
	size_t count = (size_t)shape->requests * shape->pieces, len = count * shape->message;

	peer->memory = valloc(len);
	peer->pieces = calloc(count + shape->requests, sizeof *peer->pieces);
	if (!peer->memory || !peer->pieces)
		return false;
	peer->mr = ibv_reg_mr_iova(peer->pd, peer->memory, len, shape->iova, IBV_ACCESS_LOCAL_WRITE);
	if (!peer->mr)
		return false;
	for (size_t at = 0; at < count; at++)
		peer->pieces[at] = (struct ibv_sge){ shape->iova + at * shape->message, shape->message, peer->mr->lkey };
	peer->inline_pieces = peer->pieces + count;
	for (size_t id = 0; id < shape->requests; id++)
		peer->inline_pieces[id] = (struct ibv_sge){ (uintptr_t)inline_data + id, shape->inline_limit, 0 };
	return true;
}

/* Opens the first device, through `tap` unless that is NULL. */
struct ibv_context *open_context(const struct tap *tap)
{
	struct ibv_device **devices;
	struct ibv_context *context;

	interpose_next_open(tap);
	devices = ibv_get_device_list(NULL);
	if (!devices)
		return NULL;
	context = devices[0] ? ibv_open_device(devices[0]) : NULL;
	ibv_free_device_list(devices);
	return context;
}

/*
 * Sets up queues in a new context, or in that of `sibling`. Returns NULL with errno set, and then
 * leaks: the benchmark ends there.
 */
struct peer *peer_open(const struct tap *tap, const struct peer *sibling, const struct shape *shape,
		       const uint8_t *inline_data, uint32_t rkey, bool extended)
{
	struct peer *peer = calloc(1, sizeof *peer);

	if (!peer)
		return NULL;
	peer->shape = *shape;
	peer->rkey = rkey;
	peer->owns_context = !sibling;
	peer->context = sibling ? sibling->context : open_context(tap);
	if (!peer->context || !(peer->pd = ibv_alloc_pd(peer->context)))
		return NULL;
	if (!create_pieces(peer, inline_data) || !create_cq(peer, extended))
		return NULL;
	return create_qps(peer) && create_destinations(peer) ? peer : NULL;
}

void peer_close(struct peer *peer)
{
	for (size_t at = 0; at < peer->shape.qps; at++)
		ibv_destroy_qp(peer->qps[at]);
	for (size_t at = 0; at < peer->shape.destinations; at++)
		ibv_destroy_ah(peer->destinations[at].handle);
	if (peer->srq)
		ibv_destroy_srq(peer->srq);
	ibv_destroy_cq(peer->cq);
	ibv_dereg_mr(peer->mr);
	ibv_dealloc_pd(peer->pd);
	if (peer->owns_context)
		ibv_close_device(peer->context);
	free(peer->destinations);
	free(peer->qps);
	free(peer->pieces);
	free(peer->memory);
	free(peer);
}

uint32_t peer_qp_number(const struct peer *peer, uint32_t index)
{
	return peer->qps[index]->qp_num;
}

/* Builds the lists that the timed calls post. */
void peer_prepare(struct peer *peer, enum request request, uint32_t batch)
{
	for (uint32_t at = 0; at < batch; at++) {
		bool last = at + 1 == batch;

		peer->sends[at] = (struct ibv_send_wr){
			.next = last ? NULL : &peer->sends[at + 1],
			.num_sge = peer->shape.pieces,
			.opcode = request == WRITE ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (request == INLINE ? IBV_SEND_INLINE : 0),
			.imm_data = htobe32(peer->rkey),
			.wr.rdma.rkey = peer->rkey,
		};
		if (request == DATAGRAM)
			peer->sends[at].wr.ud.remote_qkey = QKEY;
		if (request == ADD) {
			peer->sends[at].wr.atomic.compare_add = 1;
			peer->sends[at].wr.atomic.rkey = peer->rkey;
		}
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
		if (request == RECEIVE || request == SHARED) {
			peer->receives[at].wr_id = id;
			peer->receives[at].sg_list = &peer->pieces[id];
			continue;
		}
		peer->sends[at].wr_id = id;
		peer->sends[at].sg_list = request == INLINE ? &peer->inline_pieces[id] : &peer->pieces[id];
		if (request == WRITE)
			peer->sends[at].wr.rdma.remote_addr = targets[at];
		if (request == DATAGRAM) {
			peer->sends[at].wr.ud.ah = peer->destinations[targets[at]].handle;
			peer->sends[at].wr.ud.remote_qpn = peer->destinations[targets[at]].qp;
		}
	}
	if (request == SHARED)
		return !ibv_post_srq_recv(peer->srq, peer->receives, &bad_receive);
	return !(request == RECEIVE ? ibv_post_recv(peer->qp, peer->receives, &bad_receive) :
				      ibv_post_send(peer->qp, peer->sends, &bad_send));
}

static inline bool post_all(struct peer *peer, enum request request, uint32_t batch, const uint64_t *targets)
{
	for (uint32_t first = 0; first < peer->shape.requests; first += batch)
		if (!post_batch(peer, request, first, batch, targets + first))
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
	case DATAGRAM:
		return SPECIALISED(DATAGRAM);
	default:
		return false;
	}
}

/* Takes up to `batch` completions, and adds one more than each id to `sum`. */
static inline bool poll_batch(struct peer *peer, bool extended, uint32_t batch, uint64_t *sum)
{
	struct ibv_wc completions[POLL_BATCH];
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
		if ((targets && !post_batch(peer, WRITE, first, 1, targets + first)) ||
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

static inline bool follow(struct peer *peer, const struct step *steps, uint32_t batch)
{
	static const enum ibv_wr_opcode opcodes[] = {
		[WRITE] = IBV_WR_RDMA_WRITE, [INLINE] = IBV_WR_SEND, [SEND] = IBV_WR_SEND, [READ] = IBV_WR_RDMA_READ,
		[IMMEDIATE] = IBV_WR_RDMA_WRITE_WITH_IMM, [ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
	};
	struct ibv_send_wr *bad;

	if (peer->srq || peer->shape.destinations) {
		for (uint32_t id = 0; id < peer->shape.requests; id++)
			if (!(peer->srq ? post_batch(peer, SHARED, id, 1, NULL) :
					  post_batch(peer, DATAGRAM, id, 1, &steps[id].target)))
				return false;
		return true;
	}
	for (uint32_t first = 0; first < peer->shape.requests; first += batch) {
		if (steps[first].request == RECEIVE) {
			if (!post_batch(peer, RECEIVE, first, 1, NULL))
				return false;
			continue;
		}
		for (uint32_t at = 0, id = first; at < batch; at++, id++) {
			struct ibv_send_wr *send = &peer->sends[at];
			bool is_inline = steps[id].request == INLINE;

			send->wr_id = id;
			send->sg_list = is_inline ? &peer->inline_pieces[id] : &peer->pieces[id * peer->shape.pieces];
			if (peer->shape.fresh_lists) {
				for (uint32_t piece = 0; piece < peer->shape.pieces; piece++)
					peer->fresh_list[piece] = send->sg_list[piece];
				send->sg_list = peer->fresh_list;
			}
			send->opcode = opcodes[steps[id].request];
			send->send_flags = steps[id].signalled * IBV_SEND_SIGNALED | is_inline * IBV_SEND_INLINE;
			/* An atomic keeps its address in the same place. */
			send->wr.rdma.remote_addr = steps[id].target;
		}
		if (ibv_post_send(peer->qps[steps[first].qp], peer->sends, &bad))
			return false;
	}
	return true;
}

/* Posts a round of a script, `batch` requests to a call. Receives and datagrams go one by one. */
__attribute__((flatten)) bool peer_follow(struct peer *peer, const struct step *steps, uint32_t batch)
{
	return batch == 1 ? follow(peer, steps, 1) : follow(peer, steps, batch);
}

/* Polls until the queue is empty. Returns the sum of one more than each id, or FAILED. */
__attribute__((flatten)) uint64_t peer_drain(struct peer *peer)
{
	uint64_t sum = 0, before;

	do {
		before = sum;
		if (!(peer->extended ? poll_batch(peer, true, UINT32_MAX, &sum) :
				       poll_batch(peer, false, POLL_BATCH, &sum)))
			return FAILED;
	} while (sum != before && !peer->extended);
	return sum;
}
