/*
 * Debian's DPDK mlx4 driver, through DPDK's public API. It is a library of its own, which is loaded
 * only for its cases, because DPDK starts threads and changes libibverbs' settings as it loads.
 */
#include <sched.h>

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>
#include <rte_version.h>

/* As in src/ethernet/mod.rs. */
#define BURST 32
#define FRAME 64
#define DEPTH 512
#define BUFFERS 2047
#define CACHE 256
enum work { RECEIVE, TRANSMIT, FORWARD };

static struct rte_mempool *pool;

const char *dpdk_name(void)
{
	return rte_version();
}

/* Starts one queue each way, with no offload. Returns an errno, or 0. */
int dpdk_start(void)
{
	char *words[] = { "bench", "--no-huge", "-m", "64", "--no-shconf", "--no-telemetry",
			  "--iova-mode=va", "--log-level=error", "-a", "0000:00:04.0,port=0" };
	struct rte_eth_conf config = { 0 };
	cpu_set_t cpus;
	int error;

	/* DPDK would pin the thread that the other contenders run on. */
	sched_getaffinity(0, sizeof(cpus), &cpus);
	if (rte_eal_init(RTE_DIM(words), words) < 0)
		return rte_errno;
	sched_setaffinity(0, sizeof(cpus), &cpus);
	pool = rte_pktmbuf_pool_create("frames", BUFFERS, CACHE, 0, RTE_MBUF_DEFAULT_BUF_SIZE,
				       SOCKET_ID_ANY);
	if (!pool)
		return rte_errno;
	error = rte_eth_dev_configure(0, 1, 1, &config);
	error = error ?: rte_eth_tx_queue_setup(0, 0, DEPTH, SOCKET_ID_ANY, NULL);
	error = error ?: rte_eth_rx_queue_setup(0, 0, DEPTH, SOCKET_ID_ANY, NULL, pool);
	return -(error ?: rte_eth_dev_start(0));
}

/* Returns the bytes of the frames that it received or, if it sends, of those that it sent. */
uint64_t dpdk_round(enum work work, size_t bursts)
{
	struct rte_mbuf *frames[BURST];
	uint64_t bytes = 0;

	while (bursts--) {
		uint16_t count = BURST;

		if (work != TRANSMIT) {
			count = rte_eth_rx_burst(0, 0, frames, BURST);
		} else {
			if (rte_pktmbuf_alloc_bulk(pool, frames, BURST))
				return 0;
			for (int i = 0; i < BURST; i++)
				frames[i]->pkt_len = frames[i]->data_len = FRAME;
		}
		if (work != RECEIVE) {
			bytes += FRAME * rte_eth_tx_burst(0, 0, frames, count);
		} else {
			for (int i = 0; i < count; i++)
				bytes += frames[i]->data_len;
			rte_pktmbuf_free_bulk(frames, count);
		}
	}
	return bytes;
}
