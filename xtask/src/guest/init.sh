#!/busybox sh
# The guest's only process besides the command. /job holds the settings, and the command as "$@".
# A step that fails ends this script, so the kernel panics and xtask shows the console.
set -eu
/busybox mkdir -p /bin /proc /sys /run /share /changes /host
/busybox --install -s /bin
export PATH=/bin
. /job

fail() {
    echo "init: $*"
    sleep 0.1 # lets the serial port drain
    exit 1
}

await() {
    for _ in $(seq 500); do
        if eval "$2" 2>/dev/null; then return; fi
        sleep 0.02
    done
    fail "$1"
}

mount_host() {
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t devtmpfs devtmpfs /dev
    ln -s /proc/self/fd /dev/fd
    ln -s fd/0 /dev/stdin
    ln -s fd/1 /dev/stdout
    ln -s fd/2 /dev/stderr
    mkdir /dev/shm /dev/hugepages
    mount -t tmpfs tmpfs /dev/shm
    mount -t hugetlbfs hugetlbfs /dev/hugepages

    modprobe -a virtio_pci virtio_console 9pnet_virtio 9p overlay
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /share
    # An overlay makes /tmp writable without hiding what the host keeps there.
    mount -t tmpfs tmpfs /changes
    mkdir /changes/files /changes/work
    mount -t overlay -o lowerdir=/share,upperdir=/changes/files,workdir=/changes/work host /host
    mkdir -p /host/lib/modules
    for directory in /tmp /var/tmp /run; do mount -o bind /host$directory /host$directory; done
    for directory in /proc /sys /dev /lib/modules; do mount -o rbind $directory /host$directory; done
    mount -o remount,bind,ro /host
}

start_cards() {
    if $vfio; then
        card=/sys/bus/pci/devices/0000:00:04.0
        echo vfio-pci >"$card/driver_override"
        # The IOMMU does not remap interrupts, because the model's bypass it.
        modprobe vfio_iommu_type1 allow_unsafe_interrupts=1
        modprobe vfio-pci
        [ -e "$card/vfio-dev" ] || fail "vfio-pci did not take the card"
        cards=$((cards - 1))
    fi
    [ "$cards" -gt 0 ] || return 0

    modprobe mlx4_core
    if $ethernet; then
        modprobe mlx4_en
        for link in /sys/class/net/eth*; do ip link set "${link##*/}" up; done
    fi
    modprobe mlx4_ib
    for index in $(seq 0 $((cards - 1))); do
        device=/sys/class/infiniband/mlx4_$index
        [ -e "$device" ] || fail "Linux's driver did not start mlx4_$index"
        await "port 1 of mlx4_$index did not become active" "grep -q '4: ACTIVE' $device/ports/1/state"
    done
}

start_soft_roce() {
    modprobe -a crc32_generic dummy rdma_rxe
    ip address add 192.0.2.1/24 dev dummy0
    ip link set dummy0 up
    chroot /host /usr/bin/rdma link add rxe0 type rxe netdev dummy0
    await "rxe0 got no IPv4 GID" "grep -q c000:0201 /sys/class/infiniband/rxe0/ports/1/gids/1"
}

run_command() {
    await "the output ports did not appear" "[ -e /dev/vport*p3 ]"
    # Pipes, because a port can be opened only once, which would break /dev/stdout.
    mkfifo /run/stdout /run/stderr
    cat /run/stdout >"$(echo /dev/vport*p1)" &
    copy_stdout=$!
    cat /run/stderr >"$(echo /dev/vport*p2)" &
    copy_stderr=$!

    status=0
    (
        ulimit -l unlimited
        exec </dev/null >/run/stdout 2>/run/stderr
        exec chroot /host /usr/bin/env -i -C "$working_directory" "$@"
    ) || status=$?

    # What the command left running would hold the pipes open. Kernel threads have no exe.
    for process in /proc/[0-9]*; do
        case ${process##*/} in
            1 | "$copy_stdout" | "$copy_stderr") ;;
            *) [ ! -e "$process/exe" ] || kill -KILL "${process##*/}" || true ;;
        esac
    done
    wait
    echo $status >"$(echo /dev/vport*p3)"
}

mount_host
ip link set lo up
modprobe ib_uverbs
start_cards
if $rxe; then start_soft_roce; fi
if dmesg | grep 'unknown parameter'; then fail "a module has no such parameter"; fi
# panic_on_warn takes effect only part of the way into the boot.
[ $(($(cat /proc/sys/kernel/tainted) & 512)) = 0 ] || fail "the kernel printed a warning"
run_command "$@"
echo b >/proc/sysrq-trigger
