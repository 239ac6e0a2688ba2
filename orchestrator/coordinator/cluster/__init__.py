"""Scheduling work on a Ray cluster whose machines share no disk.

The caller's process (`driver`) submits a Ray task for each piece of work. The task (`slot`) hands it to an ordinary
pool, whose worker has the caller's cache for its remote tier. So the remote's read-through, lease and write-back are
what find cached jobs, compile equal jobs once and bring the results home.

    worker --socket--> slot --actor call--> mailbox <--long poll-- driver --> the caller's cache
"""

from importlib.util import find_spec

from ...errors import UsageError

if not find_spec("ray"):
    raise UsageError("compiling on a cluster needs Ray; install Orchestrate with its extra: orchestrate[ray]")
