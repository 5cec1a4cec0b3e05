"""The whole job with no key: the real SDK, the proxy and a scripted upstream."""
