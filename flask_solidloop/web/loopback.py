"""Tells whether an address or a host names this machine."""

from ipaddress import ip_address
from urllib.parse import urlsplit


def is_loopback_address(text: str) -> bool:
    try:
        address = ip_address(text)
    except ValueError:
        return False
    # A server that listens on IPv6 sees an IPv4 client as ::ffff:127.0.0.1.
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_loopback_host(host: str) -> bool:
    """Whether `host` is `localhost` or a loopback address, with at most a port. No DNS is asked."""
    try:
        parts = urlsplit(f"//{host}")
        name, port = parts.hostname or "", parts.port
    except ValueError:
        return False
    # urlsplit is lenient, so the parts must spell the whole of what was sent.
    spelled = (f"[{name}]" if ":" in name else name) + ("" if port is None else f":{port}")
    return spelled == host and (name == "localhost" or is_loopback_address(name))
