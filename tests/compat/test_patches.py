"""A patch is for one thread, nests, and is always undone."""

import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.compat import patches
from orchestrator.compat.patches import patched


class Base:
    def inherited(self):
        return 1


class Owner(Base):
    @staticmethod
    def own():
        return 1


BEFORE = dict(vars(Owner))
each_kind = pytest.mark.parametrize("name", ["own", "inherited"])


@each_kind
def test_patches_nest_on_one_thread_and_are_undone(name):
    def ask():
        return getattr(Owner(), name)()

    with patched(Owner, name, lambda outer, *args: outer(*args) + 1), ThreadPoolExecutor() as elsewhere:
        with patched(Owner, name, lambda outer, *args: outer(*args) * 10):
            assert (ask(), elsewhere.submit(ask).result()) == (20, 1)
        assert ask() == 2
    assert vars(Owner) == BEFORE


@each_kind
def test_ctrl_c_at_any_line_leaves_nothing_behind(name):
    def interrupt(frame, event, argument):
        if frame.f_code.co_filename != patches.__file__:
            return None
        # Python looks for signals only at calls and loops, and so not as it enters a `try` or leaves a `with`.
        if event == "line" and not source[frame.f_lineno - 1].strip().startswith(("try:", "with ")):
            lines.append(frame.f_lineno)
            if len(lines) > survived:
                raise KeyboardInterrupt
        return interrupt

    source = inspect.getsource(patches).splitlines()
    for survived in itertools.count():  # noqa: B007
        lines = []
        sys.settrace(interrupt)
        try:
            with patched(Owner, name, print):
                pass
            break
        except KeyboardInterrupt:
            assert vars(Owner) == BEFORE, f"after line {lines[-1]}"
        finally:
            sys.settrace(None)
    assert survived > 10
