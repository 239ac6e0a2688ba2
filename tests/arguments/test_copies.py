"""A dry run is given copies of its arguments, and a call builds its result anew. Neither may show. None compiles."""

import operator
import weakref

import pytest
import torch

import orchestrator

pytestmark = pytest.mark.usefixtures("inference")
X = torch.ones(2)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Pair(tuple):
    scale = 1


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def with_attribute(owner, value):
    owner.scale = value
    return owner


def attributes_of_a_tuple(wrap):
    read, make = wrap(lambda pair: pair.scale), wrap(lambda x: with_attribute(Pair([x]), 5))
    return [read(with_attribute(Pair([X]), scale)) for scale in (2, 3)], make(X).scale


def an_object_as_a_key(wrap):
    key, read = Plain(scale=2), wrap(lambda table: [key.scale for key in table])
    return read({key: X}), read({with_attribute(key, 3): X})


def a_new_key_in_a_result(wrap):
    make = wrap(lambda x: {Plain(): x})
    return make(X).keys() == make(X).keys()


def the_ends_of_a_range(wrap):
    return [*map(wrap(lambda steps: steps.start), (range(0), range(2, 2)))]


def a_dict_that_holds_its_attributes(wrap):
    return sorted(with_attribute(wrap(lambda x: Dotted(x=x))(X), 2))


def a_slot_that_is_deleted(wrap):
    slotted = with_attribute(type("Slotted", (), {"__slots__": ("scale",)})(), 2)
    wrap(lambda owner: delattr(owner, "scale"))(slotted)
    return hasattr(slotted, "scale")


def a_key_of_a_weak_dict(wrap):
    known = Plain()
    table = weakref.WeakKeyDictionary({known: 5})
    return [*map(wrap(lambda key: table.get(key)), (Plain(), known))]


def identity_by_a_function(wrap):
    return [*map(wrap(lambda x: operator.is_(x, X)), (X + 1, X))]


def a_computed_name_on_a_tensor(wrap):
    return [*map(wrap(lambda x: getattr(x, "SCALE".lower(), 1)), (X, with_attribute(X + 1, 2)))]


def the_hash_of_an_argument(wrap):
    return [wrap(lambda value: hash(value))(each) == hash(each) for each in (X, Plain(), "text")]


def a_legacy_type(wrap):
    return [*map(wrap(lambda x: isinstance(x, torch.FloatTensor)), (X, X.long()))]


def whether_it_is_a_view(wrap):
    return [*map(wrap(lambda x: x._is_view()), (X, X[:]))]


def a_size_by_keyword(wrap):
    return [*map(wrap(lambda x: torch.numel(input=x)), map(torch.ones, (2, 3, 4)))]


@pytest.mark.parametrize(
    "story",
    [
        attributes_of_a_tuple,
        an_object_as_a_key,
        a_new_key_in_a_result,
        the_ends_of_a_range,
        a_dict_that_holds_its_attributes,
        a_slot_that_is_deleted,
        a_key_of_a_weak_dict,
        identity_by_a_function,
        a_computed_name_on_a_tensor,
        the_hash_of_an_argument,
        a_legacy_type,
        whether_it_is_a_view,
        a_size_by_keyword,
    ],
)
def test_it_goes_as_in_eager(story):
    assert story(orchestrator.compile) == story(lambda function: function)
