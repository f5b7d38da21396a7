"""Finds one set of dotted names in another: whole names only, up to one shared leading wrapper."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

# Components that only say which container a network sits in, and that one side may lack.
_WRAPPERS = ("model", "transformer", "diffusion_model", "unet", "language_model", "module")


@dataclass(frozen=True)
class Located:
    found: dict[str, str]
    missing: list[str]
    ambiguous: dict[str, list[str]]


def locate(
    wanted: Collection[str], known: Iterable[str], prefix: str | None, flattened: bool = False
) -> Located:
    """`flattened`: the wanted names have "_" for ".", as kohya writes them."""

    def spell(name: str) -> str:
        return name.replace(".", "_") if flattened else name

    index = defaultdict(list)
    for name in (known := list(known)):
        index[spell(name)].append(name)

    def attempt(dropped: str, added: str) -> dict[str, list[str]]:
        # A head sits outside the wrapper, so it keeps its own name.
        moved = {name: spell(added) + name.removeprefix(spell(dropped)) for name in wanted}
        matches = {name: index.get(moved[name]) or index.get(name) for name in wanted}
        return {name: match for name, match in matches.items() if match}

    attempts = [attempt("", "")]
    if len(attempts[0]) < len(wanted):
        wrappers = (*_WRAPPERS, prefix) if prefix else _WRAPPERS
        attempts += [attempt(lead, "") for lead in _leads(wanted, wrappers)]
        attempts += [attempt("", lead) for lead in _leads(known, wrappers)]
    most = max(map(len, attempts))
    choices: dict[str, set[str]] = defaultdict(set)
    for matches in attempts:
        for name, match in matches.items() if len(matches) == most else ():
            choices[name].update(match)
    best = next(matches for matches in attempts if len(matches) == most)
    return Located(
        {name: match[0] for name, match in best.items() if len(choices[name]) == 1},
        [name for name in wanted if name not in best],
        {name: sorted(choices[name]) for name in best if len(choices[name]) > 1},
    )


def _leads(names: Iterable[str], wrappers: tuple[str, ...]) -> list[str]:
    def leads(name: str) -> Iterator[str]:
        lead = ""
        for component in name.split(".")[:-1]:
            if component not in wrappers:
                return
            yield (lead := f"{lead}{component}.")

    return sorted({lead for name in names for lead in leads(name)})
