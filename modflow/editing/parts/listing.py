"""Makes a part show only the submodules, parameters and buffers that it needs.

The model's `forward` needs the whole copy of the model, absent weights included. But optimizers,
`state_dict()` and `print` must see only what is needed. So the part has a second module tree.

A module that is needed whole appears in both trees. A module that is needed only in part gets a
*listing*: an object of the same class that registers just the needed entries, and that the part
never calls. The part itself is the listing of the model. For a head that ends at `blocks.0`:

    the copy that runs              what the user sees
    Net                             Extracted       a listing
      stem                            stem          the same object
      blocks                          blocks        a listing
        0                               0           the same object
        1    absent weights
      fc     absent weights
"""

from __future__ import annotations

from typing import Any

from torch import nn

from modflow.editing import models, sharing
from modflow.editing.parts.absent import Absent
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk

# The dicts in which an `nn.Module` registers things, which are called tables here.
_TABLES = (torch_compat.CHILDREN, torch_compat.PARAMETERS, torch_compat.BUFFERS)
_NOT_SYNCED = frozenset(
    {*vars(nn.Module()), "forward", torch_compat.APPLY, torch_compat.COMPILED_CALL}
)

Listed = set[tuple[int, str]]  # entries of the copy: the id of a table, and a name in that table
Listings = list[tuple[nn.Module, nn.Module]]  # pairs of a module of the copy and its listing
_Tables = dict[str, dict[str, Any]]  # one module's tables, by their names in `_TABLES`


def register(part: nn.Module, model: nn.Module, listed: Listed) -> Listings:
    """Fill `part` with the listed entries of the model's copy. Returns the listings in `part`."""
    builder = _TreeBuilder(listed)
    builder.show(model, listing=part)
    in_part = set(map(id, walk(part)))  # The listing of a module that is not needed was dropped.
    return [(module, listing) for module, listing in builder.listings if id(listing) in in_part]


def listed_in(part: nn.Module, listings: Listings) -> Listed:
    """Return the entries of the model's copy that a part shows at present."""
    listing_ids = {id(listing) for _, listing in listings}
    whole = [(module, module) for module in walk(part) if id(module) not in listing_ids]
    return {
        (id(getattr(module, kind)), name)
        for module, shown in (*listings, *whole)
        for kind in _TABLES
        for name, _ in getattr(shown, kind).items()  # A scripted module's table is no dict.
    }


def with_listings(
    entry: nn.Module, model: nn.Module, listings: Listings
) -> list[tuple[nn.Module, nn.Module | None]]:
    """Pair the modules that run with their listings, for a tracer that knows only the listings.

    The model itself gets None, since the call of the part stands for its call. So does a module
    that is not listed and has a hook, which may skip it.
    """
    shown = {id(module): listing for module, listing in listings if module is not model}
    hooked = (each for each in walk(model) if id(each) in shown or "forward" in vars(each))
    return [(entry, None), (model, None), *((each, shown.get(id(each))) for each in hooked)]


def sync_to_model(listings: Listings) -> None:
    """Pass the user's changes on to the model's copy, such as `part.fc = nn.Linear(8, 2)`."""
    _sync(listings, to_model=True)


def sync_from_model(listings: Listings) -> None:
    """Show the changes to the model's copy, such as a buffer that `forward` has replaced."""
    _sync(listings, to_model=False)


def _sync(listings: Listings, *, to_model: bool) -> None:
    """Copy the flag, attributes and entries that both have between modules and listings."""
    listing_ids = {id(listing) for _, listing in listings}
    for module, listing in listings:
        source, target = (listing, module) if to_model else (module, listing)
        if target.training != source.training:
            target.training = source.training
        for name in vars(listing).keys() - _NOT_SYNCED:
            item = vars(source).get(name, vars(listing)[name])
            if (
                vars(target).get(name) is not item
                and type(item) is not Absent
                and hasattr(module, name)
            ):
                vars(target)[name] = item
        for kind in _TABLES:
            shown, own = getattr(listing, kind), getattr(module, kind)
            for name, item in shown.items():
                if name in own and id(item) not in listing_ids and own[name] is not item:
                    if to_model:
                        own[name] = item
                    elif type(own[name]) is not Absent:
                        shown[name] = own[name]


class _TreeBuilder:
    """Builds the module tree that the user sees, from the leaves up."""

    def __init__(self, listed: Listed) -> None:
        self.listings: Listings = []
        self._listed = listed
        self._shown: dict[int, nn.Module | None] = {}  # the results of `show`, by the module's id

    def show(self, module: nn.Module, listing: nn.Module | None = None) -> nn.Module | None:
        """Return the module itself if all its entries are needed, and else a listing of it.

        If `listing` is given, that object is filled and returned. The result is None for a module
        that is still being built, which happens when a child refers back to its parent.
        """
        if id(module) in self._shown:
            return self._shown[id(module)]
        self._shown[id(module)] = None
        children = {name: self.show(child) for name, child in torch_compat.children(module)}
        tables = self._needed_entries(module, children)
        if listing is None and not _has_all_entries(tables, module):
            listing = _shallow_copy(module)
        if listing is not None:
            unsaved: set[str] = getattr(module, torch_compat.UNSAVED_BUFFERS, set())
            vars(listing).update(tables, training=module.training)
            vars(listing)[torch_compat.UNSAVED_BUFFERS] = unsaved
            self.listings.append((module, listing))
        self._shown[id(module)] = module if listing is None else listing
        return self._shown[id(module)]

    def _needed_entries(self, module: nn.Module, children: dict[str, nn.Module | None]) -> _Tables:
        """Return a module's tables with only the entries to show.

        `children` has the result of `show` for each child. A child is shown if it is listed
        itself, or has a listed tensor somewhere inside.
        """
        tables: _Tables = {}
        for kind in (torch_compat.PARAMETERS, torch_compat.BUFFERS):
            table = getattr(module, kind)
            tables[kind] = {
                name: tensor for name, tensor in table.items() if (id(table), name) in self._listed
            }
        table = getattr(module, torch_compat.CHILDREN)
        tables[torch_compat.CHILDREN] = {
            name: child
            for name, child in children.items()
            if child is not None and ((id(table), name) in self._listed or any(models.slots(child)))
        }
        return tables


def _has_all_entries(tables: _Tables, module: nn.Module) -> bool:
    return all(
        tables[kind].get(name) is item
        for kind in _TABLES
        for name, item in getattr(module, kind).items()
    )


def _shallow_copy(module: nn.Module) -> nn.Module:
    """Return an object with a module's class and attributes, but without its hooked `forward`."""
    copied = object.__new__(type(module))
    vars(copied).update({name: item for name, item in vars(module).items() if name != "forward"})
    sharing.protect_like(copied, module)
    return copied
