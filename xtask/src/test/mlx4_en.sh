# Linux's Ethernet driver on two cabled cards, which judges the model's wire and offloads.
# eth0 is port 1 of the first card. eth2, port 1 of the second, moves to its own namespace.
pingpong=$1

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

# RoCE on mlx4 works only in the first namespace, so for now both ends are in it.
address_both_ends() {
    for setting in accept_local arp_ignore; do echo 1 >/proc/sys/net/ipv4/conf/all/$setting; done
    modprobe 8021q || return
    for end in 0:1 2:2; do
        link=eth${end%:*}
        ip address add 192.0.2.${end#*:}/24 dev $link &&
            ip link add link $link name $link.7 up type vlan id 7 &&
            ip address add 203.0.113.${end#*:}/24 dev $link.7 || return
    done
    # Our own probe for a neighbour follows the routes, which keep it within this host.
    busybox ping -q -c 1 -w 1 -I eth0.7 203.0.113.2
    busybox ping -q -c 1 -w 1 -I eth2.7 203.0.113.1
    [ "$(ip neighbour show to 203.0.113.0/24 | grep -c lladdr)" = 2 ]
}

# gid_index DEVICE TAIL: the kernel adds the GID of a new address a moment later.
gid_index() {
    for _ in $(seq 20); do
        file=$(grep -ls "$2\$" /sys/class/infiniband/$1/ports/1/gids/?) && echo "${file##*/}" && return
        sleep 0.1
    done
}

# roce PEER TRANSPORT NETWORK: ours at .1 of the network, which is in hexadecimal, and the peer at .2.
roce() {
    rally "$pingpong --transport $2 -d mlx4_0 -g $(gid_index mlx4_0 "$3"01)" \
        "$1 -d mlx4_1 -g $(gid_index mlx4_1 "$3"02)" 127.0.0.1
}

# Without these, the transfer would prove less than it seems to.
offloads_in_use() {
    dmesg | grep -q 'Using 2 RX rings' && ! dmesg | grep 'LSO not supported'
}

check "segmentation and RSS" offloads_in_use
check "addresses for RoCE" address_both_ends
check "RoCE connection" roce ibv_rc_pingpong rc c000:02
check "RoCE datagrams on a VLAN" roce "$pingpong --transport ud" ud cb00:71
check "ping" cable
check "10 MB over TCP" tcp_transfer
