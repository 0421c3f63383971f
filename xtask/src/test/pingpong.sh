# examples/pingpong against rdma-core's programs. Set $pingpong to its path.
next_port=18600

# rally SERVER CLIENT HOST: each is a command line without its port and its host.
# Both sleep on events, because two processes that poll would wait out each other's time slices.
rally() {
    next_port=$((next_port + 1))
    timeout 120 $1 -e -c -n 50 -p $next_port >/tmp/server 2>&1 &
    until ss -Hltn | grep -q :$next_port; do
        kill -0 $! || break
        sleep 0.1
    done
    timeout 120 $2 -e -c -n 50 -p $next_port "$3" >/tmp/client 2>&1 && wait $! &&
        grep -q '^50 iters' /tmp/server && grep -q '^50 iters' /tmp/client &&
        # rdma-core's -c reports wrong data without failing.
        ! grep 'invalid data' /tmp/server || {
        cat /tmp/server /tmp/client
        return 1
    }
}

# both_ways TRANSPORT OUR_OPTIONS THEIR_OPTIONS
both_ways() {
    ours="$pingpong --transport $1 $2"
    theirs="ibv_$1_pingpong $3"
    rally "$theirs" "$ours" 127.0.0.1 && rally "$ours" "$theirs" 127.0.0.1
}
