"""Where ranks listen. Neither gloo, NCCL nor the rendezvous has authentication, so one machine's stay on loopback."""

import logging
import os
import socket
import sys
from datetime import timedelta

import torch.distributed as dist

from target.base.errors import UserError

log = logging.getLogger(__name__)

LOOPBACK, LOOPBACK_INTERFACE = "127.0.0.1", "lo" if sys.platform == "linux" else "lo0"
# torchrun's own store binds every interface, whatever address it is given. With this it has a file instead.
PRIVATE_TORCHRUN = (
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file "
    f"--local-addr {LOOPBACK}"
)


def on_one_machine() -> bool:
    address = os.environ["MASTER_ADDR"]
    is_loopback = address in ("localhost", "::1") or address.startswith("127.")
    return is_loopback or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]


def choose_interface() -> None:
    """Left alone, gloo takes the address of the host's name, and NCCL the first interface that is not loopback."""
    if not (named := os.environ.get("GLOO_SOCKET_IFNAME")) and not on_one_machine():
        raise UserError(
            "Ranks on several machines accept anyone who can reach them, so name the interface of a network that you "
            f"trust, as in GLOO_SOCKET_IFNAME=eth0. This machine has {', '.join(interfaces())}."
        )
    if named and (unknown := set(named.split(",")) - set(interfaces())):
        raise UserError(f"GLOO_SOCKET_IFNAME names {min(unknown)}, and this machine has {', '.join(interfaces())}.")
    os.environ["GLOO_SOCKET_IFNAME"] = named or LOOPBACK_INTERFACE
    os.environ.setdefault("NCCL_SOCKET_IFNAME", named or LOOPBACK_INTERFACE)


def interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def loopback_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Returns the rendezvous of one machine's ranks. torch would bind every interface, unless it is given a socket."""
    port = int(os.environ["MASTER_PORT"])
    try:
        listening = None if rank else socket.create_server((LOOPBACK, port)).detach()
    except OSError as error:
        raise UserError(f"The ranks cannot meet on port {port}: {error.strerror}. Use another MASTER_PORT.") from error
    return dist.TCPStore(LOOPBACK, port, size, not rank, timeout, master_listen_fd=listening)


def join(timeout: timedelta) -> None:
    """Starts the default process group, over gloo."""
    choose_interface()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # by torchrun, before this process began
    if hosted and on_one_machine() and not rank:
        log.warning("torchrun's rendezvous is open to the network. To avoid that, begin with: %s", PRIVATE_TORCHRUN)
    store = loopback_store(rank, size, timeout) if on_one_machine() and not hosted else None
    dist.init_process_group("gloo", timeout=timeout, store=store, rank=rank, world_size=size)
