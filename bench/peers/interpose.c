/*
 * Stands between the packaged libibverbs and the kernel. These definitions hide the C library's in
 * the whole process; they send what concerns the device node to our native backend, and pass on
 * everything else. Until there is a tap they pass on all, and libibverbs finds the real kernel.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <rdma/ib_user_verbs.h>

#include "interpose.h"

#define NODE "/dev/infiniband/uverbs0"
/* libibverbs compares the node's device number with the one in sysfs, which is this file's. */
#define STAND_IN "/dev/null"
/* The network interface that DPDK is told the card has. */
#define INTERFACE "mlx4-model"
#define MAX_DESCRIPTORS 1024

static const struct tap *next_tap, *later_tap;
static const struct tap *taps[MAX_DESCRIPTORS];

static const struct tap *tap_of(int fd)
{
	return fd >= 0 && fd < MAX_DESCRIPTORS ? taps[fd] : NULL;
}

static bool is_node(const char *path)
{
	return next_tap && !strcmp(path, NODE);
}

void interpose_next_open(const struct tap *tap)
{
	next_tap = later_tap = tap;
}

void interpose_later_opens(const struct tap *tap)
{
	later_tap = tap;
}

int close(int fd)
{
	if (tap_of(fd))
		taps[fd] = NULL;
	return syscall(SYS_close, fd);
}

int stat(const char *path, struct stat *status)
{
	return fstatat(AT_FDCWD, is_node(path) ? STAND_IN : path, status, 0);
}

int open(const char *path, int flags, ...)
{
	mode_t mode = 0;

	if (is_node(path)) {
		int fd = openat(AT_FDCWD, STAND_IN, flags);

		if (fd >= 0 && fd < MAX_DESCRIPTORS)
			taps[fd] = next_tap;
		next_tap = later_tap;
		return fd;
	}
	if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) {
		va_list rest;

		va_start(rest, flags);
		mode = va_arg(rest, mode_t);
		va_end(rest);
	}
	return openat(AT_FDCWD, path, flags, mode);
}

/* The stand-in answers every ioctl with ENOTTY, so all commands come this way. */
ssize_t write(int fd, const void *bytes, size_t len)
{
	const struct tap *tap = tap_of(fd);
	const struct ib_uverbs_cmd_hdr *header = bytes;
	int error;

	if (!tap)
		return syscall(SYS_write, fd, bytes, len);
	error = tap_write(tap, bytes, len);
	if (error) {
		errno = error;
		return -1;
	}
	/* The backend has no descriptor for events, and libibverbs insists on one. */
	if (header->command == IB_USER_VERBS_CMD_GET_CONTEXT) {
		const struct ib_uverbs_get_context *request = (const void *)(header + 1);

		((struct ib_uverbs_get_context_resp *)request->response)->async_fd = dup(fd);
	}
	return len;
}

/* DPDK asks the kernel for the address, the MTU and the flags of the card's interface. */
int ioctl(int fd, unsigned long request, ...)
{
	struct ifreq *interface;
	va_list rest;

	va_start(rest, request);
	interface = va_arg(rest, struct ifreq *);
	va_end(rest);
	if (_IOC_TYPE(request) != _IOC_TYPE(SIOCGIFMTU) || !interface ||
	    strcmp(interface->ifr_name, INTERFACE))
		return syscall(SYS_ioctl, fd, request, interface);
	if (request == SIOCGIFHWADDR)
		memcpy(interface->ifr_hwaddr.sa_data, "\2\0\0\0\0\1", 6);
	else if (request == SIOCGIFMTU)
		interface->ifr_mtu = 1500;
	else if (request == SIOCGIFFLAGS)
		interface->ifr_flags = IFF_UP | IFF_RUNNING;
	return 0;
}

void *mmap(void *address, size_t len, int rights, int flags, int fd, off_t offset)
{
	const struct tap *tap = tap_of(fd);

	if (!tap)
		return (void *)syscall(SYS_mmap, address, len, rights, flags, fd, offset);
	return tap_map(tap, offset / getpagesize()) ?: MAP_FAILED;
}

/* Without netlink, libibverbs looks for devices under $SYSFS_PATH. */
void *nl_socket_alloc(void)
{
	return next_tap ? NULL : ((void *(*)(void))dlsym(RTLD_NEXT, __func__))();
}
