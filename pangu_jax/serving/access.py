"""Who may use the server. It loads no JAX, so a refusal to start comes at once."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from input_pipeline.io.errors import UserError

KEY_VARIABLE = "PANGU_API_KEY"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def require_key_off_loopback(host: str, api_key: str | None) -> None:
    if not api_key and not is_loopback(host):
        raise UserError(
            f"--host={host} lets other machines use the model, so it needs an API key: set {KEY_VARIABLE}, "
            "or pass --api_key"
        )


def has_key(authorization: str, api_key: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    keys = (key.encode(errors="replace") for key in (given.strip(), api_key))
    return hmac.compare_digest(*keys) and scheme.lower() == "bearer"


def is_local(host: str, origin: str | None) -> bool:
    """By a request's headers. A page from another site can make a browser on this machine call loopback."""
    try:
        addresses = [f"//{host}"] if origin is None else [f"//{host}", origin]
        return all(is_loopback(urlsplit(address).hostname) for address in addresses)
    except ValueError:
        return False
