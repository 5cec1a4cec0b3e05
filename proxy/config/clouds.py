"""The services that an upstream can belong to, and how to tell which."""

import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from proxy.core.policy.routes import Route


@dataclass(frozen=True, slots=True)
class Cloud:
    #: The value of the setting `platform`.
    name: str
    title: str
    #: A pattern for its host names. Its group, if it has one, is the AWS region.
    hosts: str
    #: Its name in OpenTelemetry's conventions.
    provider: str
    #: The variables in which its clients look for a base URL.
    url_variables: tuple[str, ...] = ()
    #: The variable that has Claude Code use it.
    switch: str = ""
    #: What stands before `/v1/messages` on its hosts.
    prefix: str = ""
    #: For a service of AWS: its name in a signature.
    aws_service: str = ""
    #: Another company runs it, so it takes no key of Anthropic's.
    third_party: bool = False


_AWS = r"(?:-fips)?\.([a-z0-9-]+)\.(?:vpce\.)?(?:amazonaws\.com(?:\.cn)?|api\.aws)"

ANTHROPIC = Cloud("anthropic", "Anthropic's API", r"api\.anthropic\.com", "anthropic")
BEDROCK = Cloud(
    "bedrock",
    "Bedrock",
    r"(?:.+\.)?bedrock-runtime" + _AWS,
    "aws.bedrock",
    url_variables=("ANTHROPIC_BEDROCK_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"),
    switch="CLAUDE_CODE_USE_BEDROCK",
    prefix="/anthropic",
    aws_service="bedrock",
    third_party=True,
)
MANTLE = Cloud(
    "bedrock-mantle",
    "Bedrock Mantle",
    r"(?:.+\.)?bedrock-mantle" + _AWS,
    "aws.bedrock",
    url_variables=("ANTHROPIC_BEDROCK_MANTLE_BASE_URL",),
    switch="CLAUDE_CODE_USE_MANTLE",
    prefix="/anthropic",
    aws_service="bedrock-mantle",
    third_party=True,
)
ANTHROPIC_AWS = Cloud(
    "anthropic-aws",
    "Claude Platform on AWS",
    r"(?:.+\.)?aws-external-anthropic" + _AWS,
    "anthropic",
    url_variables=("ANTHROPIC_AWS_BASE_URL",),
    switch="CLAUDE_CODE_USE_ANTHROPIC_AWS",
    aws_service="aws-external-anthropic",
)
VERTEX = Cloud(
    "vertex",
    "Vertex",
    r"(?:[a-z0-9-]+-)?aiplatform(?:\.[a-z]+\.rep)?\.googleapis\.com",
    "gcp.vertex_ai",
    url_variables=("ANTHROPIC_VERTEX_BASE_URL",),
    switch="CLAUDE_CODE_USE_VERTEX",
    third_party=True,
)
ANTHROPIC_GOOGLE = Cloud(
    "anthropic-google",
    "Claude Platform on Google Cloud",
    r"claude\.googleapis\.com",
    "anthropic",
    url_variables=("ANTHROPIC_GOOGLE_CLOUD_BASE_URL",),
)
FOUNDRY = Cloud(
    "foundry",
    "Foundry",
    r".+\.services\.ai\.azure\.com",
    "anthropic",
    url_variables=("ANTHROPIC_FOUNDRY_BASE_URL",),
    switch="CLAUDE_CODE_USE_FOUNDRY",
    prefix="/anthropic",
    third_party=True,
)
CLOUDS = {
    cloud.name: cloud
    for cloud in (ANTHROPIC, BEDROCK, MANTLE, VERTEX, FOUNDRY, ANTHROPIC_AWS, ANTHROPIC_GOOGLE)
}


def cloud_of(route: Route) -> Cloud | None:
    """None for an upstream that could be anything, such as a gateway."""
    return CLOUDS[route.platform] if route.platform else by_host(route.upstream)


@lru_cache(maxsize=256)
def by_host(upstream: str) -> Cloud | None:
    host = _host(upstream)
    return next((cloud for cloud in CLOUDS.values() if re.fullmatch(cloud.hosts, host)), None)


def aws_region(route: Route) -> str:
    """The region that the upstream's host names, or else the route's. It may be empty."""
    cloud = by_host(route.upstream)
    found = cloud and cloud.aws_service and re.fullmatch(cloud.hosts, _host(route.upstream))
    return found[1] if found else route.aws_region


def _host(upstream: str) -> str:
    return (urlsplit(upstream).hostname or "").rstrip(".")
