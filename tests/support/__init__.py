"""What the tests share: a strict upstream, a proxy to put in front of it, and clients."""
