# What runs on our own driver, in a process that owns the card.
vfio_tests=$1

check "tests/vfio" "$vfio_tests" --ignored --test-threads=1 --skip without_an_iommu
