"""Ray probes outside addresses, so it runs only in a network namespace that has nothing but loopback."""

import os
import secrets
import socket


def isolated(*command):
    """The command, in such a namespace. That takes util-linux's `unshare` and iproute2's `ip`."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    # With a token given, Ray writes none to the home folder.
    settings = ["RAY_USAGE_STATS_ENABLED=0", "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex()}"]
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    return ["env", *settings, "unshare", "--net", *as_root, "sh", "-c", script, "sh", *map(str, command)]


def require_isolation():
    # A new namespace also gets the kernel's tunnel devices, which are down and lead nowhere.
    with open("/proc/net/route") as routes:
        if routes.readlines()[1:] or "lo" not in dict(socket.if_nameindex()).values():
            raise RuntimeError("this starts Ray, and must run under tests.loopback.isolated")
