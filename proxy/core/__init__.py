"""Every decision that the proxy makes, with no sockets, files or clocks."""
