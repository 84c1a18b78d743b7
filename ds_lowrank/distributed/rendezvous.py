"""Creates the rendezvous store and selects the network interface for Gloo."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

from ds_lowrank.errors import UserError
from ds_lowrank.settings.placement import Placement, get_master_address

_LOOPBACK = "127.0.0.1"


def create_store(placement: Placement, timeout: timedelta) -> dist.Store:
    """Return the rendezvous store. A single-node job listens only on loopback, unlike torch's default."""
    host, port = get_master_address() if placement.world_size > 1 else (_LOOPBACK, 0)
    if host not in (_LOOPBACK, "localhost"):
        return _create_multi_node_store(placement, host, port, timeout)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, _find_interface(_LOOPBACK))
    if placement.world_size == 1:
        return dist.HashStore()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _create_env_store(placement, host, port, timeout)
    try:
        listener = socket.create_server((_LOOPBACK, port)).detach() if placement.rank == 0 else None
    except OSError as error:
        raise UserError(f"Port {port} is in use. Pass another --master_port to the launcher.") from error
    return dist.TCPStore(_LOOPBACK, port, placement.world_size, placement.rank == 0, timeout, master_listen_fd=listener)


def _create_env_store(placement: Placement, host: str, port: int, timeout: timedelta) -> dist.Store:
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    store, *_ = next(dist.rendezvous("env://", placement.rank, placement.world_size, timeout=timeout))
    return dist.PrefixStore(f"ds-lowrank/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def _create_multi_node_store(placement: Placement, host: str, port: int, timeout: timedelta) -> dist.Store:
    """Also set GLOO_SOCKET_IFNAME: by default Gloo uses the hostname's address, which is often a loopback address."""
    try:
        address_info = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise UserError(f"Cannot resolve the master address {host}: {error.strerror}. Check MASTER_ADDR.") from error
    address = str(min(address_info, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    store = _create_env_store(placement, host, port, timeout)
    store.set(f"first-node/{placement.rank}", address)
    if ipaddress.ip_address(address).is_loopback:  # on the master node; other nodes resolve its external address
        resolved = (store.get(f"first-node/{rank}").decode() for rank in range(placement.world_size))
        address = next((other for other in resolved if not ipaddress.ip_address(other).is_loopback), _LOOPBACK)
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = _find_interface(address)
    return store


def _find_interface(address: str) -> str:
    """Return the name of the network interface that routes to `address`."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only looks up the route; nothing is sent
        local_address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == local_address for entry in addresses):
            return name
    raise UserError(f"No network interface has this node's address, {local_address}. Set GLOO_SOCKET_IFNAME.")
