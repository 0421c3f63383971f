/* UCX's registration cache, with registration stubbed out and no hooks on munmap. */

#include <stdint.h>

#include <ucs/memory/rcache.h>
#include <uct/api/version.h>

#define PAGE 4096

/* Until then, the alignment was the cache's, not the request's. */
#define ALIGNS_EACH_REQUEST (UCT_API >= UCT_VERSION(1, 16))

struct range {
	void *start;
	size_t len;
};

struct region {
	ucs_rcache_region_t super;
	uint32_t lkey;
};

static ucs_status_t reg(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region,
			uint16_t flags)
{
	uint64_t *registrations = context;

	((struct region *)region)->lkey = ++*registrations;
	return UCS_OK;
}

static void dereg(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
}

static void dump(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text,
		 size_t room)
{
	*text = '\0';
}

#if ALIGNS_EACH_REQUEST
static void merge(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region)
{
}
#endif

const char *ucx_name(void)
{
	return "UCX " UCT_VERNO_STRING;
}

ucs_rcache_t *ucx_create(size_t capacity, uint64_t *registrations)
{
	static const ucs_rcache_ops_t ops = {
		.mem_reg = reg,
		.mem_dereg = dereg,
		.dump_region = dump,
#if ALIGNS_EACH_REQUEST
		.merge = merge,
#endif
	};
	ucs_rcache_params_t params = {
		.region_struct_size = sizeof(struct region),
		.ops = &ops,
		.context = registrations,
		.max_regions = capacity,
		.max_size = SIZE_MAX,
		.max_unreleased = SIZE_MAX,
#if !ALIGNS_EACH_REQUEST
		.alignment = PAGE,
		.max_alignment = PAGE,
#endif
	};
	ucs_rcache_t *cache;

	return ucs_rcache_create(&params, "bench", NULL, &cache) == UCS_OK ? cache : NULL;
}

/* Gets and puts each range. Returns the sum of their keys, or zero on a failure. */
uint64_t ucx_round(ucs_rcache_t *cache, const struct range *ranges, size_t count)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < count; i++) {
		ucs_rcache_region_t *region;

		if (ucs_rcache_get(cache, ranges[i].start, ranges[i].len,
#if ALIGNS_EACH_REQUEST
				   PAGE,
#endif
				   PROT_READ | PROT_WRITE, NULL, &region) != UCS_OK)
			return 0;
		sum += ((struct region *)region)->lkey;
		ucs_rcache_region_put(cache, region);
	}
	return sum;
}
