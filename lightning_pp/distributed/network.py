"""Give gloo a network interface on which the other nodes can reach it.

Headers and small objects travel over gloo, even beside NCCL. NCCL finds an interface by itself, but gloo listens on
whatever address the host's name resolves to, and on many machines that is loopback.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil
import torch.distributed as dist

from lightning_pp._compat.old_python import add_note

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def choose_interface(store: dist.Store, rank: int, size: int, master: str) -> None:
    """Set gloo's interface from NCCL's setting or the route to the master, unless it is set. All ranks must call it."""
    family, _, _, _, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    store.set(str(rank), str(target[0]))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # this only asks the kernel for a route
        own = probe.getsockname()[0]
    if _is_loopback(own):  # this is the master's node, and only the others know its address
        own = next((seen for other in range(size) if not _is_loopback(seen := store.get(str(other)).decode())), own)
    interfaces = {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }
    routed = [name for name, addresses in interfaces.items() if own in addresses]
    allowed = allowed_by(os.environ.get(_NCCL, ""), [name for name, addresses in interfaces.items() if addresses])
    if chosen := [name for name in routed if name in allowed] or allowed or routed:
        os.environ.setdefault(_GLOO, chosen[0])


def allowed_by(setting: str, names: list[str]) -> list[str]:
    """Apply NCCL's syntax: a list of prefixes, which "=" makes whole names and "^" turns into exclusions."""
    patterns, excludes = setting.lstrip("^=").split(","), setting.startswith("^")
    is_exact = "=" in setting[:2]
    matched = [name for name in names if (name in patterns if is_exact else name.startswith(tuple(patterns)))]
    if excludes:
        return [name for name in names if name not in matched and name != "lo"]
    return matched if setting else []


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Enter this around gloo's first connection."""
    try:
        yield
    except RuntimeError as error:
        chosen = f"It is {os.environ[_GLOO]!r} here." if _GLOO in os.environ else "It is not set here."
        add_note(error, f"Set `{_GLOO}` to a network interface on which all nodes reach each other. {chosen}")
        raise


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
