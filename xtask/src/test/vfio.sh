# What runs on our own driver, in a process that owns the card.
tour=$1
vfio_tests=$2

check "mr_tour" "$tour" --device vfio:0000:00:04.0
check "tests/vfio" "$vfio_tests" --ignored --test-threads=1 --skip without_an_iommu
