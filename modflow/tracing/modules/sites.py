"""Lists every name of each module and weight, and tracks which name the model is using.

A `Site` is a module under one name. Most modules have one site, but a shared module has several:

    self.a = self.b = nn.Linear(4, 4)
    ...
    return self.a(self.b(x))

The graph should show `b` feeding `a`, yet both calls reach the same object. So for the length of a
trace, each name after the first holds a *stand-in*: a second object that shares the module's
`__dict__`. It behaves as the module does, but its identity tells which name was called.

A tied weight cannot have a stand-in. Instead, the `_parameters` dicts that hold it are replaced by
dicts that report each lookup, which helps `find_holder` to tell `head.weight` from `emb.weight`.
The `_modules` dicts that hold a shared module report their lookups in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from ubelt import group_items

from modflow.record import common_parts
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import is_leaf

# A limit on further names. Modules that all refer to each other have factorially many paths.
_MOST_ALIASES = 200_000


@dataclass(slots=True, eq=False, repr=False)
class Site:
    """A module under one name."""

    index: int
    module: nn.Module
    cls: type[nn.Module]  # The class before the run. A lazy module changes its class when it runs.
    attribute_path: str | None  # As `get_submodule` takes it. None for an unregistered module.
    path: str | None  # The name in the graph, which a subclass of the tracer may change.
    parent: Site | None
    role: str = "part"  # "layer", "leaf", "container", or "part" of a layer
    is_leaf: bool = False  # Judged by its structure, whichever modules the user wants as layers.
    layer: Site | None = None  # The site itself if it is a layer, or the layer around it.
    handle: nn.Module | None = None  # The stand-in, for a name after the module's first.
    forward: Any = None  # For a shared module: the `forward` to install when this name is used.
    children: dict[str, Site] = field(default_factory=dict)

    def join(self, name: str) -> str | None:
        """Return the path of this module's attribute `name`, or None if it is unregistered."""
        return _join(self.path, name)

    def __repr__(self) -> str:
        return f"<Site {self.path!r} ({self.cls.__name__})>"


def _join(path: str | None, name: str) -> str | None:
    return None if path is None else f"{path}.{name}" if path else name


class Sites:
    """Owns the sites of a model's modules, and knows which name the model used last.

    Args:
        is_layer: The tracer's `is_leaf_module`.
        path_of: The tracer's `path_of_module`.
        not_leaves: The ids of modules that have no children, but were seen to call other layers.

    Attributes:
        all: Every site, with each parent before its children.
        of_module: The sites of each module, by the module's id.
        of_handle: The site that a call of an object means, by the id of the module or stand-in.
        holders: The sites and names that hold each parameter, by the parameter's id.
    """

    def __init__(
        self,
        is_layer: Callable[[nn.Module, str], bool],
        path_of: Callable[[nn.Module], str],
        not_leaves: Container[int],
    ) -> None:
        self.all: list[Site] = []
        self.of_module: dict[int, list[Site]] = {}
        self.of_handle: dict[int, Site] = {}
        self.holders: dict[int, list[tuple[Site, str]]] = {}
        self.weights: list[Tensor] = []  # Kept alive, so that their ids are not reused.
        self._last_named: dict[int, Site] = {}  # By the id of a module or a parameter.
        self._is_layer, self._path_of, self._not_leaves = is_layer, path_of, not_leaves

    def add(self, top: nn.Module, path: str | None) -> Site:
        """Add sites for `top` and its descendants, and return the site of `top`.

        `path` is "" for the model itself, and None for a module that the model does not register.
        """
        start = len(self.all)
        pending: list[tuple[nn.Module, Site | None, str]] = [(top, None, "")]
        while pending:
            module, parent, name = pending.pop()
            is_known = id(module) in self.of_module
            if is_known and self._is_left_out(module, parent, path):
                continue
            own_path = _join(parent.attribute_path, name) if parent else path
            site = Site(len(self.all), module, type(module), own_path, own_path, parent)
            self.all.append(site)
            if is_known:
                self.of_module[id(module)].append(site)
            else:
                self.of_module[id(module)], self.of_handle[id(module)] = [site], site
            if own_path:
                site.path = self._path_of(module)
            children = torch_compat.children(module)
            self._assign_role(site, children)
            self.note_weights(site, is_new=True)
            if parent:
                parent.children[name] = site
            for name, child in reversed(children):
                pending.append((child, site, name))
        if path == "" and not any(site.role == "layer" for site in self.all):
            self._make_root_a_layer_if_it_matches()
        return self.all[start]

    def forget_hooks(self) -> None:
        """Drop the references to the tracer. No module can be added afterwards."""
        vars(self).update(_is_layer=None, _path_of=None)

    def attribute_path(self, module: nn.Module) -> str | None:
        """Return the path of a stand-in, or the latest that was added for a module."""
        site = self._latest_site(module)
        return site.attribute_path if site else None

    def is_leaf(self, module: nn.Module) -> bool:
        """Tell whether a module is a leaf, as `layers.is_leaf` defines it."""
        site = self._latest_site(module)
        return site is not None and site.is_leaf

    def _latest_site(self, module: nn.Module) -> Site | None:
        sites = self.of_module.get(id(module))
        return sites[-1] if sites else self.of_handle.get(id(module))

    def note_weights(self, site: Site, *, is_new: bool = False) -> None:
        """Add a site to the `holders` of its parameters. `is_new` skips the check for repeats."""
        for name, weight in torch_compat.parameters(site.module):
            holders = self.holders.get(id(weight))
            if holders is None:
                self.holders[id(weight)] = [(site, name)]
                self.weights.append(weight)
            elif is_new or (site, name) not in holders:
                holders.append((site, name))

    def use(self, site: Site) -> None:
        """Note that the caller just reached a module by this name."""
        self._last_named[id(site.module)] = site
        if site.forward is not None:
            vars(site.module)["forward"] = site.forward

    def last_used(self, module: nn.Module) -> Site:
        """Return the site through which the model last reached a module, or else its first."""
        return self._last_named.get(id(module)) or self.of_module[id(module)][0]

    def find_weight(self, tensor: Any) -> Tensor | None:
        """Return the parameter that a tensor is or shares its memory with, or else None."""
        if id(tensor) in self.holders:
            return tensor  # type: ignore[no-any-return]
        storage = torch_compat.storage_of(tensor)
        is_buffer = id(tensor) in self._buffer_holders
        return None if storage is None or is_buffer else self._weights_by_storage.get(storage)

    @cached_property
    def _weights_by_storage(self) -> dict[Any, Tensor]:
        """The parameters by storage, except those that share one, as an LSTM's do on a GPU."""
        plain = [weight for weight in self.weights if type(weight) is nn.Parameter]
        sharing = group_items(plain, torch_compat.storage_of)
        return {storage: weights[0] for storage, weights in sharing.items() if len(weights) == 1}

    def find_holder(self, held: Any, caller: Site) -> tuple[Site, str] | None:
        """Return the module and the name under which `caller` reached a parameter or a buffer."""
        if id(held) not in self.holders and isinstance(held, nn.Parameter):
            for site in self.all:  # FSDP replaces parameters during the run.
                self.note_weights(site)
        if holders := self.holders.get(id(held)):
            return holders[0] if len(holders) == 1 else self._likeliest_holder(held, caller)
        for name, buffer in torch_compat.buffers(caller.module):
            if buffer is held:
                return caller, name
        holder = self._buffer_holders.get(id(held)) if isinstance(held, Tensor) else None
        return holder[:2] if holder else None

    @cached_property
    def _buffer_holders(self) -> dict[int, tuple[Site, str, Tensor]]:
        return {
            id(buffer): (site, name, buffer)
            for site in reversed(self.all)
            for name, buffer in torch_compat.buffers(site.module)
        }

    def _likeliest_holder(self, weight: Tensor, caller: Site) -> tuple[Site, str]:
        """Return the site and the name through which `caller` most likely reached a tied weight.

        A layer's own parameter comes first. Then holders are ranked by these tests in turn: it lies
        inside the calling layer, the weight was last looked up on it, its name is the one last used
        for its module, and its path is closest to the caller's.
        """
        for name, own in torch_compat.parameters(caller.module) if caller.role == "layer" else ():
            if own is weight:
                return caller, name
        last = self._last_named.get(id(weight))

        def likelihood(holder: tuple[Site, str]) -> tuple[bool, bool, bool, int]:
            site = holder[0]
            return (
                site.layer is caller,
                last is not None and site.module is last.module,
                self._last_named.get(id(site.module)) is site,
                len(common_parts(site.path or "", caller.path or "")),
            )

        return max(self.holders[id(weight)], key=likelihood)

    def separate_names(self) -> None:
        """Install the stand-ins, and watch the lookups of shared modules and tied weights."""
        aliases = [site for sites in self.of_module.values() for site in sites[1:]]
        for site in aliases:
            if site.role != "part":
                site.handle = _stand_in(site)
                self.of_handle[id(site.handle)] = site
        shared = (site for sites in self.of_module.values() if len(sites) > 1 for site in sites)
        for parent in {site.parent for site in shared if site.parent and not site.parent.layer}:
            self._install_children(parent)
        for key, holders in self.holders.items():
            if len(holders) > 1 and len({id(site.module) for site, _ in holders}) > 1:
                for site, name in holders:
                    self._watch_weight(site, name, key)

    def _install_children(self, parent: Site) -> None:
        """Give a parent a `_modules` dict that holds stand-ins and reports each lookup."""
        table = _WatchedTable(getattr(parent.module, torch_compat.CHILDREN))
        for name, child in parent.children.items():
            table[name] = child.module if child.handle is None else child.handle
            table.watchers[name] = lambda child=child: self.use(child)  # type: ignore[misc]
        if parent.handle is None:
            vars(parent.module)[torch_compat.CHILDREN] = table
        elif type(parent.handle) is not type(parent.module):
            object.__setattr__(parent.handle, torch_compat.CHILDREN, table)

    def _watch_weight(self, site: Site, name: str, key: int) -> None:
        """Note `site` whenever its parameter `name` is looked up. `key` is the parameter's id."""
        table = vars(site.module).get(torch_compat.PARAMETERS)
        if isinstance(table, dict):
            if not isinstance(table, _WatchedTable):
                table = vars(site.module)[torch_compat.PARAMETERS] = _WatchedTable(table)
            table.watchers[name] = lambda: self._last_named.__setitem__(key, site)

    def _is_left_out(self, module: nn.Module, parent: Site | None, top_path: str | None) -> bool:
        """Tell whether a module that already has a site should get no further one here.

        That is so inside an unregistered module, beyond the limit on names, and in a cycle.
        """
        too_many = len(self.all) - len(self.of_module) > _MOST_ALIASES
        return top_path is None or too_many or _encloses(module, parent)

    def _assign_role(self, site: Site, children: list[tuple[str, nn.Module]]) -> None:
        """Set a new site's `role`, `layer` and `is_leaf`. Its parent's must already be set."""
        if site.parent is not None and site.parent.layer is not None:
            site.layer = site.parent.layer
            return
        if children and any(id(child) in self.of_module for _, child in children):
            children = [item for item in children if not _encloses(item[1], site)]
        leaf = site.is_leaf = (
            is_leaf(site.module, children, is_root=site.path == "")
            and id(site.module) not in self._not_leaves
        )
        # The model itself can be a layer here only if it is a leaf. A scripted model stays open,
        # because the uses of its children's weights can still be seen.
        is_eligible = site.path != "" or (
            leaf and not isinstance(site.module, torch.jit.ScriptModule)
        )
        if is_eligible and self._is_layer(site.module, site.path or ""):
            site.role, site.layer = "layer", site
        else:
            site.role = "leaf" if leaf else "container"

    def _make_root_a_layer_if_it_matches(self) -> None:
        """Make the whole model one layer, if the option `layers` matches it.

        This is a last resort for when no submodule matches, since one node shows no structure.
        """
        root = self.all[0]
        if self._is_layer(root.module, ""):
            for site in self.all:
                site.role, site.layer = "part", root
            root.role = "layer"


def _encloses(module: nn.Module, site: Site | None) -> bool:
    """Tell whether `module` is the module of `site` or of one of its ancestors."""
    while site is not None and site.module is not module:
        site = site.parent
    return site is not None


class _WatchedTable(dict[str, Any]):
    """A module's dict of children or parameters that calls `watchers[name]` on each lookup."""

    def __init__(self, table: dict[str, Any]) -> None:
        super().__init__(table)
        self.watchers: dict[str, Callable[[], None]] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.watchers:
            self.watchers[name]()
        return super().__getitem__(name)


def _stand_in(site: Site) -> nn.Module:
    """Return a new module object that shares the `__dict__` of the site's module."""
    cls: Any = type(site.module)
    needs_own_children = site.children and site.layer is None
    if needs_own_children and not isinstance(site.module, torch.jit.ScriptModule):
        cls = _with_own_children(cls)
    handle: nn.Module = object.__new__(cls)
    object.__setattr__(handle, "__dict__", vars(site.module))
    return handle


def _with_own_children(cls: Any) -> type:
    """Return a subclass that keeps `_modules` in a slot, outside the shared `__dict__`.

    A container's stand-in needs this, because its children are stand-ins too. The subclass reports
    `cls` as its `__class__`.
    """

    def find(self: nn.Module, name: str) -> Any:
        table = object.__getattribute__(self, torch_compat.CHILDREN)
        return table[name] if name in table else cls.__getattr__(self, name)

    members = {
        "__slots__": (torch_compat.CHILDREN,),
        "__getattr__": find,
        "__class__": property(lambda self: cls),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
    }
    subclass: type = type(cls)(cls.__name__, (cls,), members)
    return subclass
