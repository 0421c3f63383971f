# check NAME COMMAND...: runs one check of a boot. A failure does not keep the others from running.
failed=0
check() {
    name=$1
    shift
    echo "---- $name"
    "$@" || {
        echo "---- $name FAILED with status $?"
        failed=1
    }
}
