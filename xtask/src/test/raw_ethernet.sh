# Our raw Ethernet on Linux's driver, against Linux's own stack. It follows mlx4_en.sh in the
# same boot. eth0 and eth1 are the first card's ports, and mlx4_1 is the second card.
tcp_echo=$2
forward=$3
linux_tests=$4
devinfo=$5

load() {
    modprobe mlx4_core "$@" && modprobe -a mlx4_en mlx4_ib || return
    for link in eth0 eth1 eth2 eth3; do ip link set $link up || return; done
    ip address add 198.51.100.1/24 dev eth0
}

# await PID COMMAND...: repeats a command until it succeeds, while a process lives.
await() {
    process=$1
    shift
    until "$@"; do
        kill -0 "$process" || return
        sleep 0.1
    done
}

# It answers three, once it has booted.
ping_the_unikernel() {
    for _ in 1 2 3 4 5 6; do
        if busybox ping -c 1 -W 10 198.51.100.9; then
            busybox ping -c 2 -i 0.2 -W 10 198.51.100.9
            return
        fi
    done
    return 1
}

echo_10_mb() {
    timeout 120 "$tcp_echo" --device mlx4_1 --address 198.51.100.7 --clients 1 >/tmp/server &
    await $! grep -q listening /tmp/server &&
        timeout 120 busybox nc 198.51.100.7 7 </tmp/sent >/tmp/echoed && wait $! &&
        cat /tmp/server && cmp /tmp/sent /tmp/echoed
}

# The first card's ports are on two switches, which only the forwarder joins.
ping_through_the_forwarder() {
    ip netns add beyond && ip link set eth1 netns beyond && ip -n beyond link set eth1 up &&
        ip -n beyond address add 198.51.100.3/24 dev eth1 || return
    ! busybox ping -c 1 -W 1 198.51.100.3 >/dev/null || return
    "$forward" --device mlx4_1 --seconds 60 &
    await $! busybox ping -c 1 -W 1 198.51.100.3 && kill $!
}

ours() {
    "$linux_tests" --ignored --test-threads=1 "$@" | tee /tmp/results && grep -q 'ok. [1-9]' /tmp/results
}

devinfo_advises() {
    setpriv --bounding-set -net_raw "$devinfo" >/tmp/obstacles &&
        grep '^!.*log_num_mgm_entry_size=-1' /tmp/obstacles && grep '^!.*CAP_NET_RAW' /tmp/obstacles
}

devinfo_is_content() {
    "$devinfo" >/tmp/obstacles && ! grep '^! raw Ethernet' /tmp/obstacles
}

check "the unikernel answers a ping" ping_the_unikernel
check "our raw Ethernet without flow steering" ours steering_that_is_off
check "devinfo without flow steering" devinfo_advises
check "unloading the driver" rmmod mlx4_ib mlx4_en mlx4_core
check "loading the driver with flow steering" load log_num_mgm_entry_size=-1
check "devinfo with flow steering" devinfo_is_content
check "our raw Ethernet" ours on_ethernet::steered
check "10 MB between Linux and tcp_echo" echo_10_mb
check "a ping through forward" ping_through_the_forwarder
