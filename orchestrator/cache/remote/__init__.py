"""The remote tier, which lets machines that share no disk share their entries."""

from .tier import Link, Remote, connect

__all__ = ["Link", "Remote", "connect"]
