"""The proxy's sockets. It moves bytes and keeps time; `proxy.core` decides what they are.

`app` routes a request, `messages` runs a turn and `relay` passes on everything else. Each request
is an `exchange`, which `traffic` counts, times and ends.
"""
