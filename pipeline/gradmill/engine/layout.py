"""The selected parameters: their names, shapes and places in a flattened gradient."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from math import prod

import torch
from torch import Tensor, nn

from gradmill.engine.wrappers import bare_name, require_local
from gradmill.errors import Refusal, suggest

Selection = str | nn.Module | Tensor | Sequence[str | nn.Module | Tensor]


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    offset: int
    aliases: tuple[str, ...] = ()  # the other names of a shared parameter

    @property
    def size(self) -> int:
        return prod(self.shape)


class Layout:
    def __init__(self, named: Sequence[tuple[Sequence[str], Tensor]]) -> None:
        require_local((names[0], parameter) for names, parameter in named)
        self.parameters = [parameter for _, parameter in named]
        self.entries: list[Entry] = []
        self.width = 0
        for (name, *aliases), parameter in named:
            if not parameter.is_floating_point():
                raise Refusal(
                    f"{name} is {parameter.dtype}, and only real floating-point tensors have a gradient here. "
                    "Leave it out with `exclude`."
                )
            self.entries.append(Entry(name, tuple(parameter.shape), self.width, tuple(aliases)))
            self.width += parameter.numel()
        self.refresh()

    def follow(self, model: nn.Module) -> None:
        """Finds the parameters again by name, since loading or wrapping a model can replace them."""
        current = {bare_name(model, name): p for name, p in model.named_parameters(remove_duplicate=False)}
        for index, entry in enumerate(self.entries):
            parameter = current.get(entry.name)
            tied = all(current.get(alias) is parameter for alias in entry.aliases)
            if parameter is None or parameter.shape != entry.shape or not tied:
                raise Refusal(
                    f"The parameter {entry.name} was removed, resized or untied since it was selected, so rows would "
                    "change their layout. Make a new Engine or Recorder for the changed model."
                )
            self.parameters[index] = parameter
        require_local(zip([entry.name for entry in self.entries], self.parameters))
        self.refresh()

    def refresh(self) -> None:
        """Follows a model that was moved or cast. Pieces are multiplied and summed in `dtype`, on `device`."""
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in self.parameters) else torch.float32
        self.device = self.parameters[0].device

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __getitem__(self, key: int | str) -> Entry:
        if not isinstance(key, str):
            return self.entries[key]
        if key not in self._by_name:
            raise KeyError(f"{key} is not selected. {suggest(key, [entry.name for entry in self])}")
        return self._by_name[key]

    @cached_property
    def _by_name(self) -> dict[str, Entry]:
        return {name: entry for entry in self.entries for name in (entry.name, *entry.aliases)}

    def __repr__(self) -> str:
        return "\n".join(f"{entry.name} {list(entry.shape)} at {entry.offset}" for entry in self)

    @classmethod
    def select(
        cls, model: nn.Module, params: Selection | None = None, exclude: Selection = (), last: int | None = None
    ) -> "Layout":
        """The trainable parameters, or those that `params` or `last` name, frozen or not, less those in `exclude`."""
        names: dict[Tensor, list[str]] = {}
        beneath: dict[str, set[Tensor]] = {}  # the name of a parameter or a module, with or without its wrappers
        for wrapped, parameter in model.named_parameters(remove_duplicate=False):
            name = bare_name(model, wrapped)
            names.setdefault(parameter, []).append(name)
            for path in [*_paths(name), *_paths(wrapped.replace("_orig_mod.", ""))]:
                beneath.setdefault(path, set()).add(parameter)
        if any(map(nn.parameter.is_lazy, names)):
            raise Refusal("The model has lazy parameters, which have no shape yet. Run one batch through it first.")
        if params is not None and last is not None:
            raise Refusal("Both `params` and `last` select parameters. Give one of them.")
        if last is not None:
            chosen = _last(model, last)
        elif params is not None:
            chosen = _matching(params, beneath, "params")
        else:
            chosen = {parameter for parameter in names if parameter.requires_grad}
        chosen -= _matching(exclude, beneath, "exclude")
        if not chosen:
            raise Refusal("No parameter is selected. Name some in `params` (frozen ones too), or exclude fewer.")
        layout = cls([(aliases, parameter) for parameter, aliases in names.items() if parameter in chosen])
        for wrapped, parameter in model.named_parameters(remove_duplicate=False):
            if parameter in chosen:
                layout._by_name.setdefault(wrapped, layout[bare_name(model, wrapped)])
        return layout


def _last(model: nn.Module, count: int) -> set[Tensor]:
    owners = [own for module in model.modules() if (own := list(module.parameters(recurse=False)))]
    if not 1 <= count <= len(owners):
        raise Refusal(
            f"`last` is {count}, but the model has {len(owners)} layers with parameters. Choose 1 or more of them."
        )
    return {parameter for own in owners[-count:] for parameter in own}


def _matching(selection: Selection, beneath: dict[str, set[Tensor]], key: str) -> set[Tensor]:
    found: set[Tensor] = set()
    paths, known = sorted(beneath), set().union(*beneath.values())
    for wanted in [selection] if isinstance(selection, str | nn.Module | Tensor) else selection:
        if isinstance(wanted, str):
            matches = set().union(*[beneath[path] for path in _globbed(wanted.replace("_orig_mod.", ""), paths)])
            if not matches:
                raise Refusal(
                    f"The pattern {wanted!r} in gradient.{key} matches no parameter. {suggest(wanted, beneath)}"
                )
        else:
            matches = set(wanted.parameters()) if isinstance(wanted, nn.Module) else {wanted}
            if not matches or not matches <= known:
                raise Refusal(
                    f"`{key}` holds a {type(wanted).__name__} that is not one of the model's parameters or layers."
                )
        found |= matches
    return found


def _globbed(pattern: str, paths: list[str]) -> list[str]:
    """Only the sorted paths that share the pattern's plain beginning are tried, so that many patterns stay quick."""
    plain = re.split(r"[*?[]", pattern)[0]
    first = bisect_left(paths, plain)
    if plain == pattern:
        return [path for path in paths[first : first + 1] if path == pattern]
    candidates = takewhile(lambda path: path.startswith(plain), map(paths.__getitem__, range(first, len(paths))))
    return [path for path in candidates if path == pattern or fnmatchcase(path, pattern)]


def _paths(name: str) -> list[str]:
    """A parameter's name, and those of the modules above it."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
