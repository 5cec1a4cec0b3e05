"""The way out to an upstream or a hook.

aiohttp's `trust_env` would look it up on every request, and send `.netrc` passwords.
"""

from contextlib import suppress
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL


def proxy_for(url: URL) -> URL | None:
    """The proxy that the environment names for a URL, by the official SDK's rules."""
    proxies = getproxies()
    kind = url.scheme if proxies.get(url.scheme) else "all"
    if not (address := proxies.get(kind)) or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    # urllib knows neither a `*` within a list, nor an entry with a scheme.
    exempt = {entry.strip().lower() for entry in proxies.get("no", "").split(",")}
    if exempt & {"*", f"{url.scheme}://{url.host}", str(url.origin())}:
        return None
    with suppress(ValueError):
        proxy = URL(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("http", "https"):
            return proxy
    raise UnusableProxy(f"{kind.upper()}_PROXY")


class UnusableProxy(aiohttp.ClientError):
    """Its message is the variable's name. To connect without that proxy might break a rule."""
