"""The proxy's sockets. It moves bytes and keeps time; `proxy.core` decides what they are.

`serving` listens, `app` routes a request, `messages` hands a turn to the engine, and `relay` passes
on everything else. Each request is an `exchange`, which `traffic` counts, times and ends.
"""
