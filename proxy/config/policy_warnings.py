"""Policies that load, but won't do what their author expects."""

from hashlib import sha256

from proxy.config.policies import DEFAULT_FOLDER, Policies, overlooked
from proxy.config.policy_text import NATIVE_LINE
from proxy.core.policy.prompt import Policy
from proxy.errors import UserError

#: What people start from, in this release and earlier ones, as their copies outlive a release:
#: the digest of each native form, where it is from, and the digests of the prompts it came with.
_STARTING_POINTS = {
    "58256db8800c": ("airline", ["977f35f91ff6"]),
    "a28cf8d93461": ("airline", ["ce0b73ba6cd6"]),
    "c01f496ef542": ("coding", ["887de005c069", "f0441150ca54"]),
    "24b4c461f374": ("general", ["11b66f1f609a", "2832306bb581"]),
    "d4f1e0973342": ("retail", ["894bacdf657e", "554c9bf52cb2"]),
    "41155b781086": ("the skeleton", ["b8c1a822fc4f"]),
}


def warnings(policies: Policies) -> list[str]:
    """One line for each. A policy that is broken is an error, and is left to the caller."""
    found = []
    for name, path in policies.paths().items():
        try:
            found += [f"{path}: {problem}" for problem in problems(policies.get(name))]
        except UserError:
            continue
    if policies.folder is None and (names := overlooked()):
        found.append(
            f"./{DEFAULT_FOLDER} is not in use, though it holds {', '.join(names)}. "
            f"Add --policies {DEFAULT_FOLDER}."
        )
    return found


def problems(policy: Policy) -> list[str]:
    if policy.lacks_native_form:
        return [
            "it speaks of the think tool, so add `native`: a line "
            f"{NATIVE_LINE} and below it the checks alone."
        ]
    if known := _STARTING_POINTS.get(digest(policy.native or "")):
        source, prompts = known
        if digest(policy.prompt) not in prompts:
            return [
                f"its prompt was edited, but its native form is still that of {source}. Claude 5 "
                "and later get only the native form, so edit that too."
            ]
    return []


def digest(words: str) -> str:
    """The same however an editor has wrapped the lines."""
    return sha256(" ".join(words.split()).encode()).hexdigest()[:12]
