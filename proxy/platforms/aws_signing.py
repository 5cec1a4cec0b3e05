"""Sign requests with the AWS credentials of the proxy's own process, for `auth = "aws"`."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from proxy.core.wire.errors import ApiError

_FIX = "Give the proxy AWS credentials, as you would the AWS CLI."


class Signature(NamedTuple):
    #: To set on the request.
    headers: dict[str, str]
    #: What went into it, and must appear nowhere.
    secrets: list[str]


class AwsSigner:
    """Finding and refreshing credentials can take seconds, so all of it runs in threads.

    They are this signer's own, so that a credential source that hangs stalls no other route.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source: Any = None

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(4, "aws-signer")

    async def sign(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, scope: tuple[str, str]
    ) -> Signature:
        """`scope` is the service and the region. Raises `ApiError` if there are no credentials."""
        # AWS demands only these. Any other may still be changed on the way.
        covered = {
            name: value
            for name, value in headers.items()
            if name.lower() in ("host", "content-type") or name.lower().startswith("x-amz")
        }
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._sign, method, url, covered, body, scope
        )

    def _sign(
        self, method: str, url: str, headers: dict[str, str], body: bytes, scope: tuple[str, str]
    ) -> Signature:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        keys = self.credentials()
        # Given the query as pairs, botocore encodes it in the one way that AWS does.
        query = parse_qsl(urlsplit(url).query, keep_blank_values=True)
        request = AWSRequest(method, url, headers, body, params=query)
        SigV4Auth(keys, *scope).add_auth(request)
        added = ("Authorization", "X-Amz-Date", "X-Amz-Security-Token")
        return Signature(
            {name: request.headers[name] for name in added if name in request.headers},
            [secret for secret in (keys.token, keys.secret_key, keys.access_key) if secret],
        )

    def credentials(self) -> Any:
        """The current keys from botocore's usual chain, which refreshes them. It may block."""
        from botocore.session import Session

        try:
            with self._lock:
                self._source = self._source or Session().get_credentials()
            keys = self._source and self._source.get_frozen_credentials()
        except Exception as error:  # its message may hold a helper's output, or a secret URL
            cause = type(error).__name__
            raise ApiError(502, f"cannot get AWS credentials ({cause}). {_FIX}") from None
        if not keys:
            raise ApiError(502, f"found no AWS credentials to sign with. {_FIX}", retry=False)
        return keys
