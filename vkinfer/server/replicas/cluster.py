"""Joining a Ray cluster, or starting a local one that neither listens nor calls beyond this machine.

Ray reads its settings when it is imported, so `connected` must come before any other import of it.
"""

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from vkinfer.errors import VkinferError

_OBJECT_STORE_BYTES = 256 << 20  # only large bodies pass through it, and Ray would take 30% of the memory
_CONNECT_SECONDS = 10
_DISCREET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # In spite of its name, this holds on Linux too. Ray then doesn't look for the route to 8.8.8.8 to learn its own
    # address. A node that it starts is on loopback, and a process that joins a node takes that node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def require_ray() -> None:
    if not all(map(find_spec, ("ray", "fastapi", "mmh3"))):  # the last two come with ray[serve]
        raise VkinferError("--replicas needs Ray Serve. Install it with: pip install 'vkinfer[ray]'")


def private_environment() -> dict[str, str]:
    """The variables that keep a Ray to its own machine, and to the processes that have them.

    It needs a token because it runs whatever code it is sent, and other users and web pages can reach loopback.
    """
    return _DISCREET | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


def without_api_server() -> AbstractContextManager[object]:
    """Even with no dashboard and no usage reports, that process asks the clouds' metadata services where it runs.

    Ray has no setting for this, and Serve doesn't need the process.
    """
    return patch("ray._private.node.Node.start_api_server")


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the cluster whose head has that address, or else to a local Ray that ends with the block."""
    os.environ.update(_DISCREET, RAY_COLOR_PREFIX="0")
    # The router takes a replica for full if it is slower than this to tell its load. The usual 0.1 s loses prefixes.
    os.environ.setdefault("RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "1")
    if address is None:
        os.environ.update(private_environment())
    elif address != "auto":
        _require_listening(address)

    import ray

    with ExitStack() as stack:
        if address is None:
            # Only its owner may enter it. A socket's path must be short, which that of macOS's own folder is not.
            parent = "/tmp" if os.name == "posix" else None
            folder = tempfile.TemporaryDirectory(prefix="vkinfer-", dir=parent, ignore_cleanup_errors=True)
            stack.enter_context(folder)
        stack.callback(ray.shutdown)
        try:
            _start_local(folder.name) if address is None else ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            if address is None:
                raise VkinferError(f"Ray didn't start. {error}") from None
            raise VkinferError(
                f"Can't join the Ray cluster at {address}. This machine must be one of its nodes, with the same "
                f"versions of Ray and Python, and with its token. Ray says: {error}"
            ) from None
        yield


def _start_local(folder: str) -> None:
    import ray

    with without_api_server():
        ray.init(
            "local",
            num_cpus=1,  # it starts a process for each, and replicas ask for none
            resources={"TPU": 0},  # it would ask Google's metadata service about any that it finds
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
            _system_config={"enable_metrics_collection": False},
        )


def _require_listening(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and int(port) < 1 << 16):
        raise VkinferError(f"--ray-address {address!r} must be the HOST:PORT that `ray start --head` printed, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise VkinferError(f"No Ray answers at {address}: {reason}. Start one with `ray start --head`.") from None
