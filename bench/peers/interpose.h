#include <stddef.h>
#include <stdint.h>

/* A file of our native backend: see src/tap.rs. */
struct tap;

/* Returns an errno, or 0. */
int tap_write(const struct tap *tap, const void *frame, size_t len);
/* Returns NULL if the device has no such page. */
void *tap_map(const struct tap *tap, uint64_t page);

/* Has `tap` answer on the descriptor that libibverbs opens next, until that is closed. */
void interpose_next_open(const struct tap *tap);
/* Has another answer on the descriptors after that one. */
void interpose_later_opens(const struct tap *tap);

/* Opens the device of libibverbs that `tap` answers for: see libmlx4.c. */
struct ibv_context *open_context(const struct tap *tap);
