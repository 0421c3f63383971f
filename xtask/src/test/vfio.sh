# What runs on our own driver, in a process that owns the card.
tour=$1
vfio_tests=$2
pingpong=$3
devinfo=$4

devinfo_leads_to_the_card() {
    "$devinfo" | grep -e '--device vfio:0000:00:04.0' &&
        "$devinfo" --device VFIO:00:04.0 | grep 'port 1  *InfiniBand, Active'
}

check "devinfo" devinfo_leads_to_the_card
check "mr_tour" "$tour" --device vfio:0000:00:04.0
# The card that is cabled to ours is driven by Linux and rdma-core.
for transport in rc ud; do
    check "pingpong: $transport" both_ways $transport "-d vfio:00:04.0" "-d mlx4_0"
done
check "tests/vfio" "$vfio_tests" --ignored --test-threads=1 --skip without_an_iommu
