"""CPython's count of the times that the GIL has gone from one thread to another.

While it stands still, no other thread runs any Python. To read it takes no call, so the GIL cannot be lost in doing so.
"""

import ctypes
import functools
import sys

from ..floors import Floor

_WORD = 8
# The GIL lies this near the start of the interpreter's state, which is much longer.
_WORDS_SEARCHED = 2048
UNKNOWN = ctypes.c_uint64()
"""Stands for the count on a Python that has none."""


def _interval() -> int:
    return round(sys.getswitchinterval() * 1e6)


turn = Floor(_interval, lambda length: sys.setswitchinterval((length + 0.5) / 1e6))  # Python rounds it down.
"""The microseconds for which a thread may keep the GIL while another waits."""


@functools.cache
def switches() -> ctypes.c_uint64:
    """Its `value` is the present count. That follows the switch interval, the GIL's holder, and a flag."""
    if sys.implementation.name != "cpython" or object.__basicsize__ != 2 * _WORD or sys.maxsize < 1 << 32:
        return UNKNOWN
    start = _address_from("PyInterpreterState_Get")
    wanted = (ctypes.c_uint64 * 2)(_interval(), _address_from("PyThreadState_Get"))
    offset = ctypes.string_at(start, _WORDS_SEARCHED * _WORD).find(bytes(wanted) + bytes(ctypes.c_int(1)))
    return UNKNOWN if offset < 0 else ctypes.c_uint64.from_address(start + offset + 3 * _WORD)


def _address_from(function: str) -> int:
    return int(ctypes.PYFUNCTYPE(ctypes.c_void_p)((function, ctypes.pythonapi))())
