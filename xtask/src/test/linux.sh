# What runs on Linux's mlx4 driver: first other people's programs, which judge the model.
tour=$1
vfio_tests=$2
linux_tests=$3
devinfo=$4
self_test=$5
pingpong=$6

# The figures are those that real ConnectX-3 cards report.
real_card_figures() {
    ibv_devinfo -v -d mlx4_0 | tr -d ' \t' >/tmp/devinfo
    missing=$(printf '%s\n' \
        vendor_id:0x02c9 vendor_part_id:4099 phys_port_cnt:2 page_size_cap:0xfffffe00 \
        max_qp_wr:16351 max_sge:32 max_sge_rd:30 max_cq:65408 max_cqe:4194303 max_mr:524032 \
        max_pd:32764 max_qp_rd_atom:16 max_qp_init_rd_atom:128 'atomic_cap:ATOMIC_HCA(1)' \
        max_srq:65472 max_srq_wr:16383 max_srq_sge:31 max_pkeys:128 local_ca_ack_delay:15 \
        MEM_WINDOW MEM_WINDOW_TYPE_2B XRC MEM_MGT_EXTENSIONS RAW_IP_CSUM \
        'state:PORT_ACTIVE(4)' 'max_mtu:4096(5)' | grep -vxFf /tmp/devinfo)
    [ -z "$missing" ] || {
        cat /tmp/devinfo
        echo "ibv_devinfo did not report:" $missing
        return 1
    }
}

# It makes each obstacle in turn and does not undo them, so it comes last.
devinfo_advises() {
    "$devinfo" >/tmp/clear && grep 'port 1  *InfiniBand, Active' /tmp/clear &&
        ! grep '^!' /tmp/clear || return
    setpriv --bounding-set -ipc_lock prlimit --memlock=65536 "$devinfo" | grep '^!.*ulimit -l' || return
    echo 0 >/proc/sys/vm/nr_hugepages && "$devinfo" | grep '^!.*vm.nr_hugepages' || return
    chmod 0 /dev/infiniband/uverbs* &&
        setpriv --bounding-set -dac_override "$devinfo" | grep '^!.*read and write access' || return
    rmmod mlx4_ib && "$devinfo" | grep '^!.*modprobe' || return
}

# The card's PCI address, however it is spelt, leads to the same report as its name.
spellings_agree() {
    address=$(basename "$(readlink -f /sys/class/infiniband/mlx4_0/device)")
    "$devinfo" --device mlx4_0 >/tmp/by_name || return
    for spelling in "$address" "${address#0000:}"; do
        "$devinfo" --device "$spelling" | cmp - /tmp/by_name || return
    done
}

# The runner imports every test module that it finds, which is slow on an emulated CPU.
python_suite() (
    cd "$(mktemp -d)" || exit
    find /usr/share/doc/rdma-core/tests -type f \
        \( ! -name 'test_*' -o -name 'test_mr.*' -o -name 'test_pd.*' \) -exec cp -t . {} +
    gunzip ./*.gz || exit
    /usr/bin/python3 run_tests.py --dev mlx4_0 test_mr.MRTest test_pd.PDTest
)

check "ibv_devinfo" real_card_figures
check "ibv_rc_pingpong" rally "ibv_rc_pingpong -d mlx4_0" "ibv_rc_pingpong -d mlx4_0" 127.0.0.1
check "rdma-core's MRTest and PDTest" python_suite
check "mr_tour" "$tour" --device mlx4_0
check "--device" spellings_agree
check "self_test" "$self_test" --device mlx4_0
for transport in rc uc ud srq; do
    check "pingpong: $transport" both_ways $transport "-d mlx4_0" "-d mlx4_0"
done
check "pingpong: global route, from port to port" both_ways rc "-g 0 -i 2 -s 10000" "-d mlx4_0 -g 0 -s 10000"
check "VFIO without an IOMMU" "$vfio_tests" --ignored without_an_iommu
check "our crates" env DISPOSABLE_MACHINE=1 "$linux_tests" --include-ignored --test-threads=1 \
    --skip on_ethernet::
check "devinfo" devinfo_advises
