"""think-proxy: a `think` tool for the model that the caller's app never sees.

    caller --request--> route --> restore --> inject --> upstream <--+
                                     ^                      |        | only think was called:
                                   store <---- hidden ---- turn -----+ answer it, go again
                                               rounds       | `--> thought log
    caller <------------------ one ordinary reply ----------+

A *round* is one upstream call. A *turn* is one caller request with all its rounds. A *hidden
round* called only `think`. A *policy* is a prompt plus a tool description. A *route* is a named
set of settings.

The proxy is invisible (no think call reaches the caller), faithful (the model sees the history
that it would see had the app run the tool), transparent (all else passes byte for byte), live
(text streams as it arrives), accountable (every thought, token and omission is logged) and
private (a thought returns only to its own conversation and credential).

`core` makes every decision and does no I/O. `store`, `thoughts`, `config` and `policy` own the
files. `server` and `admin` own the sockets, `evals` and `demo` drive a server, and `cli` is on
top. Imports point down that stack and never up. There is no public Python API.
"""
