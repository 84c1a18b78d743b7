#!/bin/sh
# Runs a command as one task on each of two nodes. Start it in new user, network, mount and UTS namespaces, which
# become node0. As on a fresh Debian, each node's own name resolves to a loopback address.
set -e
if [ -z "$SLURM_PROCID" ]; then
  SLURM_PROCID=1 unshare --net --mount --uts sh "$0" "$@" &
  second=$!
  until [ -e node1.ready ]; do sleep 0.05; done
  ip link add veth0 type veth peer name veth1 netns $second
  export SLURM_PROCID=0
else
  touch node1.ready
  until ip link show veth1 >/dev/null 2>&1; do sleep 0.05; done
fi
local_node=$SLURM_PROCID peer_node=$((1 - SLURM_PROCID))
hostname node$local_node
printf '127.0.0.1 localhost\n127.0.1.1 node%s\n10.77.0.1%s node%s\n' $local_node $peer_node $peer_node >hosts$local_node
mount --bind hosts$local_node /etc/hosts
ip link set lo up
ip address add 10.77.0.1$local_node/24 dev veth$local_node
ip link set veth$local_node up
"$@"
wait $second
