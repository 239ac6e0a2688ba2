"""The remote tier, which lets machines that share no disk share their entries."""

from .link import Link
from .tier import Remote, connect

__all__ = ["Link", "Remote", "connect"]
