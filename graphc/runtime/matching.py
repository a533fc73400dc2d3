"""Which array of a file belongs to which variable, where numbered names such as "weight_1" may have shifted."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from graphc.errors import GraphcError
from graphc.graph.naming import Name, Role
from graphc.graph.variable import Variable

_ADVICE = (
    "Save and load `model.variables`, whose names are attributes, or give the params names of their own. "
    'To pick arrays out of this file, name them yourself: gx.load(path, {"weight_1": layer.weight}, strict=False)'
)


class Entry(NamedTuple):
    """A variable, or an array in a file."""

    name: str
    base: str
    shape: tuple[int, ...]
    role: Role | None


def sources(variables: Mapping[str, Variable], stored: list[Entry], strict: bool, path: object) -> dict[str, str]:
    """The file's name for each variable. Look-alikes, which share a base name and a shape, are matched by role."""
    generated = [name for name in variables if isinstance(name, Name)]
    bases = {str(name): getattr(name, "base", None) for name in variables}
    wanted = _look_alikes([Entry(name, name.base, variables[name].host.shape, name.role()) for name in generated])
    offered = _look_alikes([x for x in stored if bases.get(x.name, x.base) == x.base])  # not one asked for by name
    found: dict[str, str] = {}
    for key, group in wanted.items():
        found |= _matched(group, offered.get(key, []), strict, path)
    unclaimed = {x.name for x in stored} - {*found.values()}
    return {name: name for name in variables if name in unclaimed} | found


def _look_alikes(entries: list[Entry]) -> dict[tuple[str, tuple[int, ...]], list[Entry]]:
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (len(entry.name), entry.name)):  # so that _10 follows _9
        groups[entry.base, entry.shape].append(entry)
    return groups


def _matched(wanted: list[Entry], offered: list[Entry], strict: bool, path: object) -> dict[str, str]:
    if not offered:
        return {}
    if (by_role := _by_role(wanted, offered)) is not None:
        return by_role
    if len(wanted) != len(offered):
        if strict:
            return {}  # the caller names what is missing
        raise GraphcError(
            f"{path} has {_listed(offered)} of the shape {wanted[0].shape}, and these variables have "
            f"{_listed(wanted)}: such names count declarations, so they do not say which is which. {_ADVICE}"
        )
    depths = [(a.role.depth, b.role.depth, a.name) for a, b in zip(wanted, offered) if a.role and b.role]
    for (_, then, first), (_, later, second) in itertools.pairwise(sorted(depths)):
        if then > later:
            raise GraphcError(
                f"the graph that wrote {path} used {second!r} before {first!r}, but this one uses it after: "
                f"they seem to be declared in another order, so each would get the other's value. {_ADVICE}"
            )
    return {a.name: b.name for a, b in zip(wanted, offered)}


def _by_role(wanted: list[Entry], offered: list[Entry]) -> dict[str, str] | None:
    """The pairs, if both sides come from the same graph. Equal roles are symmetric, and stay in order."""
    if not all(x.role for x in [*wanted, *offered]):
        return None
    ours, theirs = (Counter(x.role for x in side) for side in (wanted, offered))
    if not (ours.items() <= theirs.items() or theirs.items() <= ours.items()):
        return None
    names = {role: iter([x.name for x in offered if x.role == role]) for role in theirs}
    return {x.name: next(names[x.role]) for x in wanted if x.role in names}


def _listed(entries: list[Entry]) -> str:
    return ", ".join(repr(str(entry.name)) for entry in entries[:6]) + ", ..." * (len(entries) > 6)
