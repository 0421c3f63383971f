# Linux's Ethernet driver on two cabled cards, which judges the model's wire and offloads.
# eth0 is port 1 of the first card. eth2, port 1 of the second, moves to its own namespace.

far() { ip netns exec far "$@"; }

cable() {
    ip netns add far && ip link set eth2 netns far && far ip link set eth2 up &&
        ip address add 198.51.100.1/24 dev eth0 && far ip address add 198.51.100.2/24 dev eth2 &&
        busybox ping -c 3 -i 0.2 -w 10 198.51.100.2
}

# Linux hands the card 64 KiB at a time, and trusts its verdict on the checksums.
tcp_transfer() {
    head -c 10000000 /dev/urandom >/tmp/sent
    far timeout 60 busybox nc -l -p 5000 -e sh -c 'cat >/tmp/received' &
    until far ss -Hltn | grep -q :5000; do
        kill -0 $! || return
        sleep 0.1
    done
    timeout 60 busybox nc 198.51.100.2 5000 </tmp/sent && wait $! && cmp /tmp/sent /tmp/received
}

# Without these, the transfer would prove less than it seems to.
offloads_in_use() {
    dmesg | grep -q 'Using 2 RX rings' && ! dmesg | grep 'LSO not supported'
}

check "segmentation and RSS" offloads_in_use
check "ping" cable
check "10 MB over TCP" tcp_transfer
check "unloading the driver" rmmod mlx4_ib mlx4_en mlx4_core
