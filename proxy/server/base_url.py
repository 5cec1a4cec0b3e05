"""What a caller's base URL may add to the proxy's address: `/r/ROUTE` and `/proxy-key/KEY`."""

from typing import NamedTuple
from urllib.parse import unquote


class SplitPath(NamedTuple):
    route: str | None
    proxy_key: str
    #: The API's own path, still percent-encoded.
    rest: str


def split_path(path: str) -> SplitPath:
    """The two may come in either order."""
    path, route = _take("/r/", path)
    path, key = _take("/proxy-key/", path)
    if route is None:
        path, route = _take("/r/", path)
    return SplitPath(route, unquote(key) if key else "", path)


def _take(marker: str, path: str) -> tuple[str, str | None]:
    if not path.startswith(marker):
        return path, None
    value, _, rest = path.removeprefix(marker).partition("/")
    return "/" + rest, value
