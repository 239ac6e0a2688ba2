"""Ending a process, and all that it started, when its parent ends."""

import fcntl
import os
import select
import signal


def tie(lifeline: int) -> None:
    """Lead a process group, which the kernel kills once the other end of the pipe `lifeline` is closed.

    The parent-death signal would leave a C++ compiler running, and a watching thread needs the interpreter lock,
    which native code can hold for ever. Nothing may be written to the pipe.
    """
    os.setpgid(0, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(lifeline)
    if poll.poll(0):  # Closed already.
        os.killpg(0, signal.SIGKILL)
