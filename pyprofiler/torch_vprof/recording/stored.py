"""Read the program's objects without running its code.

The recorder's Python runs while a thread of the program waits, perhaps with a lock that a property, a
`__getattr__`, a metaclass or a dictionary's subclass would want too.
"""

from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any


def class_name(kind: type) -> str:
    return str.__str__(vars(type)["__name__"].__get__(kind))


def bases(kind: type) -> tuple[type, ...]:
    """The class itself comes first."""
    return tuple(vars(type)["__mro__"].__get__(kind))


def definitions(kind: type, name: str) -> Iterator[object]:
    """What the class and each of its bases define under this name."""
    namespaces = (vars(type)["__dict__"].__get__(base) for base in bases(kind))
    return (namespace[name] for namespace in namespaces if name in namespace)


def attribute(owner: object, name: str) -> object:
    """What the object's dictionary, a slot or its class holds under this name; or None."""
    kind = type(owner)
    if issubclass(kind, type):
        return next(definitions(owner, name), None)  # type: ignore[arg-type]
    in_class = next(definitions(kind, name), None)
    if type(in_class) is MemberDescriptorType:
        try:
            return in_class.__get__(owner)
        except AttributeError:
            return None
    return dict.get(namespace(owner), name, in_class)


def namespace(owner: object) -> dict[str, Any]:
    for each in definitions(type(owner), "__dict__"):
        if type(each) is GetSetDescriptorType or type(each) is MemberDescriptorType:
            return each.__get__(owner)  # type: ignore[no-any-return]
    return {}


def items(mapping: object) -> list[tuple[str, object]]:
    """Those of a dictionary, or of a subclass, that have a string as key. Nothing for any other object."""
    if not issubclass(type(mapping), dict):
        return []
    pairs: Any = dict.items(mapping)  # type: ignore[arg-type]
    return [(str.__str__(key), value) for key, value in list(pairs) if issubclass(type(key), str)]


def function(value: object) -> FunctionType | None:
    """The function inside static methods and decorators."""
    for _ in range(16):
        inner = attribute(value, "__func__" if type(value) is staticmethod else "__wrapped__")
        if inner is None:
            break
        value = inner
    return value if type(value) is FunctionType else None
