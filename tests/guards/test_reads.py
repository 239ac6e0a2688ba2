"""Whatever a forward reads, a change to it shows in the next call."""

import abc
import collections
import contextvars
import copy
import dataclasses
import datetime
import enum
import functools
import importlib
import inspect
import io
import itertools
import json
import logging
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import typing
import uuid
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.models import check
from support.splitting import around, one_cache, one_cache_folder, parts, rows  # noqa: F401

import orchestrator
from orchestrator.dispatch import engine

pytestmark = pytest.mark.usefixtures("one_cache")
SETTINGS = {"factor": 2}
STORIES = {}


def story(stays_whole):
    """A story gives what reads the factor from the model, what changes it from 2 to 3, and the model's attributes."""
    return lambda tell: STORIES.setdefault(tell.__name__, (tell, stays_whole))


class Holder:
    factor = 2


def setting(owner, name="factor"):
    return lambda model: setattr(owner, name, 3)


@story(stays_whole=True)
def a_context_variable_with_a_dict(patch):
    variable = contextvars.ContextVar("settings")
    variable.set({"factor": 2})
    return lambda self: variable.get()["factor"], lambda model: variable.get().update(factor=3), {}


@story(stays_whole=True)
def a_context_variable_that_was_unset(patch):
    variable = contextvars.ContextVar("factor")
    return lambda self: variable.get(2), lambda model: variable.set(3), {}


@story(stays_whole=True)
def getenv(patch):
    return lambda self: int(os.getenv("STORY_FACTOR", "2")), lambda model: patch.setenv("STORY_FACTOR", "3"), {}


@story(stays_whole=True)
def all_of_the_environment(patch):
    read = lambda self: 2 + any(name.startswith("STORY_") for name in os.environ)  # noqa: E731
    return read, lambda model: patch.setenv("STORY_FACTOR", "3"), {}


@story(stays_whole=True)
def an_event_on_the_model(patch):
    return lambda self: 2 + self.flag.is_set(), lambda model: model.flag.set(), {"flag": threading.Event()}


@story(stays_whole=True)
def a_name_from_a_list(patch):
    attributes = {"names": ["LEFT"], "left": Holder()}
    return lambda self: getattr(self, self.names[0].lower()).factor, setting(attributes["left"]), attributes


@story(stays_whole=True)
def vars_of_the_model(patch):
    return lambda self: vars(self)["kno" + "b"[:1]][0], lambda model: model.knob.insert(0, 3), {"knob": [2]}


@story(stays_whole=True)
def a_deep_copy(patch):
    inner = types.SimpleNamespace(values=[2])
    read = lambda self: [*vars(copy.deepcopy(self.holder).inner).values()][0][0]  # noqa: E731, RUF015
    return read, lambda model: inner.values.insert(0, 3), {"holder": types.SimpleNamespace(inner=inner)}


@story(stays_whole=True)
def a_dataclass_as_a_tuple(patch):
    held = dataclasses.make_dataclass("Held", ["sizes"])([2])
    return lambda self: dataclasses.astuple(held)[0][0], lambda model: held.sizes.insert(0, 3), {}


@story(stays_whole=True)
def an_object_behind_a_cached_function(patch):
    settings = functools.lru_cache(maxsize=4)(lambda: Holder())
    return lambda self: settings().factor, lambda model: setattr(settings(), "factor", 3), {}


@story(stays_whole=True)
def a_cached_function_that_is_cleared(patch):
    source = io.StringIO("2\n3\n")
    factor = functools.cache(lambda: int(source.readline()))
    return lambda self: factor(), lambda model: factor.cache_clear(), {}


@story(stays_whole=True)
def an_attribute_put_on_a_weight_later(patch):
    read = lambda self: getattr(self.body[0].weight, "factor", 2)  # noqa: E731
    return read, lambda model: setattr(model.body[0].weight, "factor", 3), {}


@story(stays_whole=True)
def a_default_argument(patch):
    def read(self, held=[2]):  # noqa: B006
        return held[0]

    return read, lambda model: read.__defaults__[0].insert(0, 3), {}


@story(stays_whole=True)
def a_loggers_level(patch):
    logger = logging.getLogger("story")
    patch.setattr(logger, "level", logging.INFO)
    return lambda self: 2 + logger.isEnabledFor(logging.DEBUG), lambda model: logger.setLevel(logging.DEBUG), {}


@story(stays_whole=True)
def a_chain_of_maps(patch):
    chain = collections.ChainMap({}, {"factor": 2})
    return lambda self: chain["factor"], lambda model: chain.update(factor=3), {}


@story(stays_whole=True)
def a_member_of_an_enum(patch):
    Speed = enum.Enum("Speed", {"SLOW": 2, "FAST": 3})
    return lambda self: self.speed.value, lambda model: setattr(model, "speed", Speed.FAST), {"speed": Speed.SLOW}


@story(stays_whole=True)
def a_small_array(patch):
    array = np.full(9, 2)
    return lambda self: int(np.max(array)), lambda model: array.put(4, 3), {}


@story(stays_whole=True)
def something_opaque_on_a_line_that_does_not_run(patch):
    def read(self):
        if self.factor > 9:
            print(time.time())
        return self.factor

    return read, lambda model: setattr(model, "factor", 3), {"factor": 2}


@story(stays_whole=True)
def a_module_that_gains_a_name(patch):
    module = types.ModuleType("settings")
    return lambda self: getattr(module, "factor", 2), setting(module), {}


@story(stays_whole=True)
def a_module_imported_by_a_call(patch):
    patch.setitem(sys.modules, "story_settings", module := types.ModuleType("story_settings"))
    module.factor = 2
    return lambda self: importlib.import_module("story_settings").factor, setting(module), {}


@story(stays_whole=True)
def a_function_that_gains_an_attribute(patch):
    def read(self):
        return getattr(read, "factor", 2)

    return read, setting(read), {}


@story(stays_whole=True)
def a_slot_that_was_unset(patch):
    slotted = type("Slotted", (), {"__slots__": ("factor",)})()
    return lambda self: getattr(slotted, "factor", 2), setting(slotted), {}


@story(stays_whole=True)
def a_metaclass(patch):
    kind = type("Meta", (type,), {"factor": 2})("Kind", (), {})
    return lambda self: kind.factor, setting(type(kind)), {}


@story(stays_whole=True)
def the_order_of_an_ordered_dict(patch):
    factors = collections.OrderedDict(first=2, second=3)
    return lambda self: next(iter(factors.values())), lambda model: factors.move_to_end("first"), {}


@story(stays_whole=True)
def a_getter_with_a_constant_path(patch):
    holder = Holder()
    return lambda self: operator.attrgetter("held.factor")(self), setting(holder), {"held": holder}


@story(stays_whole=True)
def a_getter_that_the_model_holds(patch):
    holder = Holder()
    return lambda self: self.get(self), setting(holder), {"held": holder, "get": operator.attrgetter("held.factor")}


@story(stays_whole=True)
def a_path_in_a_format(patch):
    holder = Holder()
    return lambda self: int("{.held.factor}".format(self)), setting(holder), {"held": holder}  # noqa: UP032


@story(stays_whole=True)
def through_json(patch):
    table = {"factor": 2}
    return lambda self: json.loads(json.dumps(table))["factor"], lambda model: table.update(factor=3), {}


@story(stays_whole=True)
def an_attribute_of_a_function_that_does_not_run(patch):
    def helper():
        pass

    helper.factor = 2
    return lambda self: helper.factor, setting(helper), {}


@story(stays_whole=True)
def attributes_replaced_as_a_whole(patch):
    holder = Holder()
    return lambda self: holder.factor, lambda model: setattr(holder, "__dict__", {"factor": 3}), {}


@story(stays_whole=True)
def the_dict_behind_a_proxy(patch):
    table = {"factor": 2}
    proxy = types.MappingProxyType(table)
    return lambda self: proxy["factor"], lambda model: table.update(factor=3), {}


@story(stays_whole=True)
def a_tensor_that_is_asked_about_by_keyword(patch):
    other = torch.ones(2)
    return lambda self: torch.numel(input=other), lambda model: other.resize_(3), {}


@story(stays_whole=True)
def a_format_that_the_model_holds(patch):
    attributes = {"held": Holder(), "template": "{0.held.factor:d}"}
    return lambda self: int(self.template.format(self)), setting(attributes["held"]), attributes


@story(stays_whole=True)
def a_format_method_that_the_model_holds(patch):
    attributes = {"held": Holder(), "fill_in": "{m.held.factor}".format_map}
    return lambda self: int(self.fill_in({"m": self})), setting(attributes["held"]), attributes


@story(stays_whole=True)
def namespaces_that_are_compared(patch):
    first, second = types.SimpleNamespace(zone=[]), types.SimpleNamespace(zone=[])
    return lambda self: 2 + (first != second), lambda model: first.zone.append(1), {}


@story(stays_whole=True)
def a_first_attribute_of_a_function_that_does_not_run(patch):
    def helper():
        pass

    return lambda self: getattr(helper, "factor", 2), setting(helper), {}


@story(stays_whole=True)
def a_first_attribute_of_a_library(patch):
    return lambda self: getattr(torch, "factor", 2), lambda model: patch.setattr(torch, "factor", 3, raising=False), {}


@story(stays_whole=True)
def an_attribute_of_a_cached_function(patch):
    cached = functools.cache(lambda: 1)
    return lambda self: getattr(cached, "factor", 2), setting(cached), {}


@story(stays_whole=True)
def the_name_of_a_function(patch):
    def ab():
        pass

    return lambda self: len(ab.__name__), lambda model: setattr(ab, "__name__", "abc"), {}


@story(stays_whole=True)
def a_default_that_inspect_finds(patch):
    def helper(factor=2):
        pass

    read = lambda self: inspect.signature(helper).parameters["factor"].default  # noqa: E731
    return read, lambda model: setattr(helper, "__defaults__", (3,)), {}


@story(stays_whole=True)
def the_bases_of_a_class(patch):
    kind, other = type("Kind", (Holder,), {}), type("Other", (Holder,), {"factor": 3})
    return lambda self: kind.factor, lambda model: setattr(kind, "__bases__", (other,)), {}


@story(stays_whole=True)
def a_registration_with_an_abstract_class(patch):
    kind = abc.ABCMeta("Kind", (), {})
    return lambda self: 2 + issubclass(Holder, kind), lambda model: kind.register(Holder), {}


@story(stays_whole=True)
def an_attribute_of_a_member_of_an_enum(patch):
    Speed = enum.Enum("Speed", "SLOW FAST")
    return lambda self: getattr(Speed(1), "factor", 2), setting(Speed.SLOW), {}


@story(stays_whole=True)
def the_arguments_of_an_exception(patch):
    error = ValueError(2)
    return lambda self: error.args[0], lambda model: setattr(error, "args", (3,)), {}


@story(stays_whole=True)
def a_loggers_handlers(patch):
    logger = logging.Logger("story")
    return lambda self: 2 + len(logger.handlers), lambda model: logger.addHandler(logging.NullHandler()), {}


@story(stays_whole=True)
def the_buffers_that_do_not_persist(patch):
    read = lambda self: 2 + len(self._non_persistent_buffers_set)  # noqa: E731
    return read, lambda model: model._non_persistent_buffers_set.add("table"), {}


@story(stays_whole=True)
def a_setting_for_torchs_future(patch):
    read = lambda self: 2 + torch.__future__.get_swap_module_params_on_conversion()  # noqa: E731
    return read, lambda model: patch.setattr(torch.__future__, "_swap_module_params_on_conversion", True), {}


@story(stays_whole=True)
def a_setting_of_dynamos(patch):
    config = importlib.import_module("torch._dynamo.config")
    return lambda self: 2 + config.verbose, lambda model: patch.setattr(config, "verbose", True), {}


@story(stays_whole=True)
def the_models_attributes_replaced_as_a_whole(patch):
    return (
        lambda self: self.factor,
        lambda model: setattr(model, "__dict__", vars(model) | {"factor": 3}),
        {"factor": 2},
    )


@story(stays_whole=True)
def an_annotation_that_is_edited(patch):
    def helper(factor: 2):
        pass

    read = lambda self: inspect.signature(helper).parameters["factor"].annotation  # noqa: E731
    return read, lambda model: helper.__annotations__.update(factor=3), {}


@story(stays_whole=True)
def annotations_that_are_replaced(patch):
    def helper(factor: 2):
        pass

    return (
        lambda self: helper.__annotations__["factor"],
        lambda model: setattr(helper, "__annotations__", {"factor": 3}),
        {},
    )


@story(stays_whole=True)
def a_class_that_only_an_annotation_leads_to(patch):
    class Annotated:
        held: type("Held", (), {"factor": 2})

    read = lambda self: typing.get_type_hints(Annotated)["held"].factor  # noqa: E731
    return read, lambda model: setattr(Annotated.__annotations__["held"], "factor", 3), {}


@story(stays_whole=True)
def the_annotations_of_a_class(patch):
    class Annotated:
        first: int
        second: int

    read = lambda self: len(typing.get_type_hints(Annotated))  # noqa: E731
    return read, lambda model: Annotated.__annotations__.update(third=int), {}


@story(stays_whole=True)
def the_docstring_of_a_class(patch):
    kind = type("Kind", (), {"__doc__": "ab"})
    return lambda self: len(kind.__doc__), lambda model: setattr(kind, "__doc__", "abc"), {}


@story(stays_whole=True)
def the_module_of_a_class_in_its_repr(patch):
    kind = type("Kind", (), {"__module__": "xx"})
    return lambda self: repr(kind).count("x"), lambda model: setattr(kind, "__module__", "xxx"), {}


@story(stays_whole=True)
def the_name_of_a_class_in_its_repr(patch):
    kind = type("xx", (), {"__module__": "m"})
    return lambda self: f"{kind}".count("x"), lambda model: setattr(kind, "__qualname__", "xxx"), {}


@story(stays_whole=True)
def a_list_among_the_defaults_of_a_function_that_does_not_run(patch):
    def helper(held=[2]):  # noqa: B006
        pass

    return lambda self: helper.__defaults__[0][0], lambda model: helper.__defaults__[0].insert(0, 3), {}


@story(stays_whole=True)
def a_registration_with_a_subclass_of_an_abstract_class(patch):
    kind = abc.ABCMeta("Kind", (), {})
    narrower = abc.ABCMeta("Narrower", (kind,), {})
    return lambda self: 2 + isinstance(Holder(), kind), lambda model: narrower.register(Holder), {}


@story(stays_whole=True)
def a_registration_that_match_sees(patch):
    held = type("Held", (), {"__len__": lambda self: 0})()

    def read(self):
        match held:
            case []:
                return 3
        return 2

    return read, lambda model: collections.abc.Sequence.register(type(held)), {}


@story(stays_whole=True)
def whether_a_logger_has_handlers(patch):
    logger = logging.Logger("story")
    logger.parent = logging.Logger("parent")
    return lambda self: 2 + logger.hasHandlers(), lambda model: logger.parent.addHandler(logging.NullHandler()), {}


@story(stays_whole=True)
def a_global_that_comes_to_hide_a_builtin(patch):
    return lambda self: round(2.2), lambda model: patch.setitem(globals(), "round", lambda number: 3), {}


@story(stays_whole=True)
def a_format_that_is_held_beside_a_constant_one(patch):
    attributes = {"held": Holder(), "template": "{0.held.factor:d}"}
    return lambda self: int("{}".format(self.template.format(self))), setting(attributes["held"]), attributes  # noqa: UP032


@story(stays_whole=False)
def the_globals_of_a_function(patch):
    read = lambda self: setting.__globals__["SETTINGS"]["factor"]  # noqa: E731
    return read, lambda model: patch.setitem(SETTINGS, "factor", 3), {}


@story(stays_whole=False)
def a_format_that_is_computed(patch):
    holder = Holder()
    return lambda self: int("{0.HELD.factor}".lower().format(self)), setting(holder), {"held": holder}


@story(stays_whole=False)
def the_subclasses_of_a_class(patch):
    kind, kept = type("Kind", (), {}), []
    return lambda self: 2 + len(kind.__subclasses__()), lambda model: kept.append(type("Sub", (kind,), {})), {}


@story(stays_whole=False)
def a_getter_that_leads_to_something_opaque(patch):
    stream = io.StringIO("2")
    read = lambda self: int(operator.attrgetter("stream.getvalue")(self)())  # noqa: E731
    return read, lambda model: stream.write("3"), {"stream": stream}


@story(stays_whole=False)
def getattr_in_a_partial(patch):
    holder = types.SimpleNamespace(inner=Holder())
    get = functools.partial(getattr, holder, "inner")
    return lambda self: get().factor, setting(holder.inner), {}


@story(stays_whole=False)
def the_members_that_inspect_finds(patch):
    holder = types.SimpleNamespace(zone=[2])
    return lambda self: inspect.getmembers(holder)[-1][1][0], lambda model: holder.zone.insert(0, 3), {}


@story(stays_whole=False)
def whether_a_tensor_is_shared(patch):
    other = torch.ones(2)
    return lambda self: 2 + other.is_shared(), lambda model: other.share_memory_(), {}


@story(stays_whole=False)
def a_dotted_path(patch):
    holder = Holder()
    return (
        lambda self: functools.reduce(getattr, "HELD.factor".lower().split("."), self),
        setting(holder),
        {"held": holder},
    )


@story(stays_whole=True)
def a_weak_set(patch):
    members = weakref.WeakSet()
    return lambda self: 2 + (self in members), members.add, {}


@story(stays_whole=False)
def a_thread_local(patch):
    local = threading.local()
    return lambda self: getattr(local, "factor", 2), setting(local), {}


@story(stays_whole=False)
def a_weak_proxy(patch):
    holder = Holder()
    return lambda self: self.proxy.factor, setting(holder), {"proxy": weakref.proxy(holder)}


@story(stays_whole=False)
def a_weak_dictionary(patch):
    holder = Holder()
    registry = weakref.WeakValueDictionary(main=holder)
    return lambda self: registry["main"].factor, setting(holder), {}


@story(stays_whole=False)
def a_lock(patch):
    lock = threading.Lock()
    return lambda self: 2 + lock.locked(), lambda model: lock.acquire(), {}


@story(stays_whole=False)
def a_queue(patch):
    jobs = queue.SimpleQueue()
    return lambda self: 2 + jobs.qsize(), lambda model: jobs.put(None), {}


@story(stays_whole=False)
def a_file(patch):
    file = Path(os.environ["ORCHESTRATE_CACHE_DIR"], "factor.txt")
    file.write_text("2")
    return lambda self: int(file.read_text()), lambda model: file.write_text("3"), {}


@story(stays_whole=False)
def globals_by_a_computed_name(patch):
    return lambda self: globals()["settings".upper()]["factor"], lambda model: patch.setitem(SETTINGS, "factor", 3), {}


@story(stays_whole=False)
def a_getter_with_a_computed_name(patch):
    holder = Holder()
    return lambda self: operator.attrgetter("held.FACTOR".lower())(self), setting(holder), {"held": holder}


@story(stays_whole=False)
def something_opaque_behind_a_helper(patch):
    holder = types.SimpleNamespace(stream=io.StringIO("2"))
    find = lambda: holder  # noqa: E731
    return lambda self: int(find().stream.getvalue()), lambda model: holder.stream.write("3"), {}


@story(stays_whole=False)
def a_large_array(patch):
    array = np.full(100_000, 2)
    return lambda self: int(array[77]), lambda model: array.put(77, 3), {}


@story(stays_whole=False)
def a_switch_of_torchs(patch):
    read = lambda self: 2 + torch.backends.cudnn.benchmark  # noqa: E731
    return read, lambda model: patch.setattr(torch.backends.cudnn, "benchmark", True), {}


@story(stays_whole=False)
def a_setting_of_pythons(patch):
    limit = sys.getrecursionlimit()
    read = lambda self: 2 + (sys.getrecursionlimit() > limit)  # noqa: E731
    return read, lambda model: sys.setrecursionlimit(limit + 1), {}


@story(stays_whole=True)
def a_list_in_a_class_by_a_computed_name(patch):
    held = type("Kind", (type("Base", (), {"scales": [2]}),), {})()
    return lambda self: getattr(held, "SCALES".lower())[0], lambda model: held.scales.insert(0, 3), {}


@story(stays_whole=True)
def a_method_of_a_new_object_by_a_computed_name(patch):
    kind = type("Kind", (), {"scale": lambda self: 2})
    read = lambda self: (lambda made: getattr(made, "SCALE".lower())())(kind())  # noqa: E731
    return read, lambda model: setattr(kind, "scale", lambda self: 3), {}


@story(stays_whole=False)
def something_opaque_in_a_class_by_a_computed_name(patch):
    held = type("Kind", (), {"stream": io.StringIO("2")})()
    return lambda self: int(getattr(held, "STREAM".lower()).getvalue()), lambda model: held.stream.write("3"), {}


@story(stays_whole=True)
def a_class_that_loses_one_name_and_gains_another(patch):
    kind = type("Kind", (Holder,), {"unread": 1})
    return lambda self: kind.factor, lambda model: (delattr(kind, "unread"), setattr(kind, "factor", 3)), {}


@story(stays_whole=True)
def the_class_of_an_object_with_only_slots(patch):
    first, second = (type("Kind", (), {"__slots__": (), "factor": factor}) for factor in (2, 3))
    held = first()
    return lambda self: held.factor, lambda model: setattr(held, "__class__", second), {}


@story(stays_whole=True)
def the_class_of_a_parameter(patch):
    kind, held = type("Kind", (torch.nn.Parameter,), {}), torch.nn.Parameter(torch.ones(1))
    return lambda self: 2 + (type(held) is kind), lambda model: setattr(held, "__class__", kind), {}


@story(stays_whole=True)
def a_special_method_that_is_no_plain_function(patch):
    kind = type("Kind", (), {"__int__": staticmethod(lambda: 2)})
    held = kind()
    return lambda self: int(held), lambda model: setattr(kind, "__int__", staticmethod(lambda: 3)), {}


def as_installed(code):
    """The same code, in a file of an installed package."""
    constants = (as_installed(each) if type(each) is types.CodeType else each for each in code.co_consts)
    return code.replace(co_filename="/lib/site-packages/story.py", co_consts=(*constants,))


@pytest.mark.parametrize("name", STORIES)
def test_a_change_shows_in_the_next_call(name, monkeypatch):
    """The stories run as an installed package's code, and the rest of this file as the user's."""
    tell, stays_whole = STORIES[name]
    read, change, attributes = types.FunctionType(as_installed(tell.__code__), globals())(monkeypatch)
    model, x = around(lambda self, x: self.body(x) * read(self), **attributes), rows()
    fast = orchestrator.compile(model)
    for _ in range(3):
        before = check(fast, model, x)
    assert parts(fast) == ({"": "compiled"} if stays_whole else {"": "plain", "body": "compiled"})
    change(model)
    torch.testing.assert_close(check(fast, model, x), before * 1.5)


def draw_from_a_local_import():
    import posix

    return (lambda library: library.urandom(8).hex())(posix)


def threads_of(library):
    return library.get_num_threads()


class Libraries:
    system, arrays = os, torch


def threads_by_a_local_import():
    import torch as arrays

    return threads_of(arrays)


@pytest.mark.parametrize(
    "read",
    [
        lambda: threads_of(Libraries.arrays),
        lambda held=torch: threads_of(held),
        (lambda held: lambda: threads_of(held))(torch),
        functools.partial(lambda holder: threads_of(holder.arrays), types.SimpleNamespace(arrays=torch)),
        threads_by_a_local_import,
    ],
)
def test_a_library_that_is_handed_on_under_another_name(read, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), read())))
    for count in (1, 1, 2):
        torch.set_num_threads(count)
        assert fast(rows())[1] == count


def draw_in_the_body_of_a_class(clock=time.perf_counter):
    class Moment:
        now = clock()

    return Moment.now


@pytest.mark.parametrize(
    "draw",
    [
        draw_in_the_body_of_a_class,
        draw_from_a_local_import,
        lambda: (lambda library: library.urandom(8).hex())(Libraries.system),
        lambda: (lambda library: library.urandom(8).hex())(uuid.os),
        lambda held=os: (lambda library: library.urandom(8).hex())(held),
        lambda: (lambda library: library.urandom(8).hex())(os),
        lambda: (lambda: os)().urandom(8).hex(),
        functools.partial(lambda libraries: libraries[0].urandom(8).hex(), [os]),
        lambda: importlib.import_module("os").urandom(8).hex(),
        lambda: getattr((lambda: time)(), "monotonic_ns")(),  # noqa: B009
        lambda: getattr((lambda: time)(), "MONOTONIC_NS".lower())(),
        functools.partial(lambda counter: next(counter()), functools.cache(lambda: itertools.count())),
        functools.partial(lambda clock: clock()(), functools.cache(lambda: vars(time)["monotonic_ns"])),
        time.perf_counter,
        lambda: time.time_ns() % 1000,
        lambda: datetime.datetime.now().microsecond,
        lambda: random.uniform(0, 1),
        random.SystemRandom().random,
        lambda: np.random.rand(),
        lambda: (lambda library: library.rand())(np.random),
        functools.partial(next, itertools.count()),
        lambda: os.urandom(2)[0] + os.urandom(1)[0] / 256,
        functools.partial(lambda source: next(source), (number for number in range(99))),
    ],
)
def test_what_differs_on_each_call_is_not_frozen(draw):
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), draw())))
    assert len({fast(rows())[1] for _ in range(6)}) > 2
    assert parts(fast) == {"": "plain", "body": "compiled"}


@pytest.mark.parametrize("is_new", [False, True])
def test_a_special_method_in_c_that_no_code_names(is_new):
    kind = type("Inner", (type("Outer", (), {"__call__": staticmethod(random.random)}),), {})
    held = kind()
    draws = (lambda self, x: (self.body(x), kind()())) if is_new else (lambda self, x: (self.body(x), held()))
    fast = orchestrator.compile(around(draws))
    assert len({fast(rows())[1] for _ in range(6)}) == 6


def test_a_dict_whose_attributes_are_its_items():
    settings = type("Settings", (dict,), {"__getattr__": dict.__getitem__, "__setattr__": dict.__setitem__})(calls=0)

    def counts(self, x):
        settings.calls = settings.calls + 1
        return self.body(x)

    fast = orchestrator.compile(around(counts))
    for _ in range(4):
        fast(rows())
    assert settings == {"calls": 4}


def test_the_class_of_an_argument(monkeypatch):
    model, x = around(lambda self, x, holder: self.body(x) * holder.factor), rows()
    fast = orchestrator.compile(model)
    check(fast, model, x, Holder())
    monkeypatch.setattr(Holder, "factor", 3)
    check(fast, model, x, Holder())


def test_a_registration_that_changes_no_answer_costs_no_replay(monkeypatch):
    kind = abc.ABCMeta("Kind", (), {})
    model = around(lambda self, x: self.body(x) * (2 + isinstance(x, kind)))
    check(fast := orchestrator.compile(model), model, rows())
    kind.register(Holder)
    monkeypatch.delattr(engine, "acquire")
    check(fast, model, rows())


PAIR, WORD, LARGE = (1, 2), "word", 1000
WEIGHT = torch.nn.Parameter(rows(), requires_grad=False)


with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    is_the_literal = eval("lambda word: word is 'word'")


@pytest.mark.parametrize(
    ("ask", "calls"),
    [
        (lambda table: repr([*table]), [[{key: 0}] for key in (1, True, 1.0, 0.0, -0.0, (1,), (True,), "1")]),
        (lambda first, second: first is second, [[PAIR, PAIR], [PAIR, (*PAIR,)]]),
        (lambda first, second: first in [second], [[np.nan, np.nan], [np.nan, float("nan")]]),
        (lambda x: x.__class__ is torch.Tensor, [[torch.nn.Parameter(rows(), requires_grad=False)], [rows()]]),
        (lambda x: type(x).__name__, [[rows()], [torch.nn.Parameter(rows(), requires_grad=False)]]),
        (lambda x: isinstance(x, type(WEIGHT)), [[rows()], [copy.deepcopy(WEIGHT)]]),
        (lambda word: word is WORD, [["a"], ["b"], [WORD], [WORD.upper().lower()]]),
        (lambda table: next(iter(table)) is WORD, [[{WORD: 1}], [{WORD.upper().lower(): 1}]]),
        (
            lambda first, second: first is second,
            [[LARGE, LARGE], [LARGE, int("1000")], [0.5, 0.5], [0.5, float("0.5")]],
        ),
        (lambda pair: operator.is_(pair, PAIR), [[PAIR], [(*PAIR,)]]),
        (is_the_literal, [[WORD], [WORD.upper().lower()]]),
        (lambda pair: [pair is (PAIR if LARGE else None), 1, 2, 3], [[PAIR], [(*PAIR,)]]),
    ],
    ids=[
        "keys",
        "tuples",
        "nan",
        "class",
        "type",
        "instance",
        "strings",
        "key",
        "numbers",
        "operator",
        "literal",
        "jump",
    ],
)
def test_equal_arguments_that_a_forward_can_tell_apart(ask, calls):
    ask = types.FunctionType(as_installed(ask.__code__), globals())
    fast = orchestrator.compile(around(lambda self, x, *others: (self.body(x), ask(*others))))
    assert [fast(rows(), *call)[1] for call in calls] == [ask(*call) for call in calls]


def test_a_module_that_the_forward_is_the_first_to_import(tmp_path, monkeypatch):
    def forward(self, x):
        module = importlib.import_module("imported_in_a_forward")
        return self.body(x), module.draw()

    (tmp_path / "imported_in_a_forward.py").write_text("import itertools\ndraw = itertools.count().__next__\n")
    monkeypatch.syspath_prepend(tmp_path)
    fast = orchestrator.compile(around(forward))
    assert [fast(rows())[1] for _ in range(3)] == [0, 1, 2]


def test_a_cached_function_whose_result_is_opaque_runs_once():
    runs = []
    counter = functools.cache(lambda: (runs.append(1), itertools.count())[1])
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), next(counter()))))
    assert ([fast(rows())[1] for _ in range(3)], runs) == ([0, 1, 2], [1])


def test_a_parameter_whose_class_is_not_asked_for_leaves_the_forward_whole():
    model = around(lambda self, x: (self.body(x), type(self) is self.__class__))
    check(fast := orchestrator.compile(model), model, torch.nn.Parameter(rows(), requires_grad=False))
    assert parts(fast) == {"": "compiled"}


@pytest.mark.parametrize(
    "make",
    [
        lambda x, count: WORD.upper().lower(),
        lambda x, count: int("1000"),
        lambda x, count: float("0.5"),
        lambda x, count: 1000 + count,
        lambda x, count: count / 2,
        lambda x, count: (x, [1], (*PAIR,)),
        lambda x, count: np.float32(2),
    ],
    ids=["string", "int", "float", "loose int", "loose float", "tuple", "numpy"],
)
def test_an_argument_that_is_passed_on_is_the_very_object(make):
    def forward(self, x, value, table):
        table["kept"] = value
        return self.body(x), value, dict(table), {0: WORD}

    fast, x = orchestrator.compile(around(forward)), rows()
    for count in range(4):
        value, key = make(x, count), WORD.upper().lower()
        _, returned, copied, own = fast(x, value, table := {key: 1})
        assert [*map(id, (returned, table["kept"], *[*table, *copied][::2], own[0]))] == [
            *map(id, (value, value, key, key, WORD))
        ]
    assert parts(fast) == {"": "compiled"}


def test_the_models_own_tuple_and_one_that_is_returned_twice():
    model = around(lambda self, x: (made := (self.body(x), []), made, self.pair, self.scale), pair=(1, 2), scale=0.5)
    first, second, pair, scale = (fast := orchestrator.compile(model))(rows())
    assert (first is second, pair is model.pair, scale is model.scale, parts(fast)) == (
        True,
        True,
        True,
        {"": "compiled"},
    )


def test_an_argument_that_the_model_keeps_is_the_very_object():
    model = around(lambda self, x, word: (self.body(x), setattr(self, "word", word)))
    fast = orchestrator.compile(model)
    for word in [WORD.upper().lower() for _ in range(3)]:
        fast(rows(), word)
        assert model.word is word


def test_a_class_that_is_assigned_to_an_argument():
    def forward(self, x, holder):
        holder.__class__ = other
        return self.body(x)

    other = type("Other", (Holder,), {})
    orchestrator.compile(around(forward))(rows(), holder := Holder())
    assert type(holder) is other


def test_a_logger_that_the_forward_changes():
    logger = logging.Logger("story")
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), logger.setLevel(logger.level + 1))))
    for _ in range(3):
        fast(rows())
    assert logger.level == 3


def test_an_array_that_is_a_methods_out_by_position():
    array = np.ones(2)
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), len(array.cumsum(0, None, array)))))
    for _ in range(3):
        fast(rows())
    assert array.tolist() == [1, 4]


def test_a_write_by_another_thread_during_a_dry_run_is_not_frozen():
    class WritesOnce(logging.Handler):
        def emit(self, record):
            if writer.ident is None:
                writer.start()
                writer.join()

    logger = logging.Logger("story")
    logger.addHandler(WritesOnce())
    model = around(lambda self, x: (self.body(x), logger.warning("a moment passes"), self.factor), factor=2)
    fast, writer = orchestrator.compile(model), threading.Thread(target=setattr, args=(model, "factor", 3))
    assert fast(rows())[2] == 3
    model.factor = 2
    assert (fast(rows())[2], parts(fast)) == (2, {"": "compiled"})


def test_hooks_that_are_reordered():
    model = around(lambda self, x: (self.body(x), ""))
    first = model.register_forward_hook(lambda module, args, result: (result[0], result[1] + "a"))
    model.register_forward_hook(lambda module, args, result: (result[0], result[1] + "b"))
    fast = orchestrator.compile(model)
    assert fast(rows())[1] == "ab"
    model._forward_hooks.move_to_end(first.id)
    assert fast(rows())[1] == "ba"


def test_the_compiled_modules_attributes_replaced_as_a_whole():
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), self.factor), factor=2))
    assert fast(rows())[1] == 2
    fast.__dict__ = vars(fast) | {"factor": 3}
    assert fast(rows())[1] == 3


def test_the_dtype_that_autocast_would_take():
    def ask():
        return torch.get_autocast_dtype("cpu")

    fast = orchestrator.compile(ask)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype, enabled=False):
            assert fast() is dtype


def test_a_global_with_the_name_of_an_attribute_costs_no_replay(monkeypatch):
    model = around(lambda self, x: self.body(x) * 2)
    monkeypatch.setitem(globals(), "body", 1000)
    check(fast := orchestrator.compile(model), model, rows())
    monkeypatch.setitem(globals(), "body", 2000)
    monkeypatch.delattr(engine, "acquire")
    check(fast, model, rows())


def test_what_one_of_torchs_own_functions_calls(monkeypatch):
    model, x = around(lambda self, x: F.softmin(self.body(x), -1)), rows()
    fast = orchestrator.compile(model)
    check(fast, model, x)
    monkeypatch.setattr(torch.Tensor, "softmax", lambda self, dim: self * 2, raising=False)
    check(fast, model, x)
    check(orchestrator.compile(model), model, x)


def test_the_choice_of_attention_kernel():
    model, x = around(lambda self, x: F.scaled_dot_product_attention(x, x, x)), rows()[None, None]
    fast = orchestrator.compile(model)
    check(fast, model, x)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        check(fast, model, x)
    assert len(fast.outcomes) == 2
