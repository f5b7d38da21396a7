"""Finds one set of dotted names in another: whole names only, up to the wrappers around them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

# Components that only say which container a network sits in, and that one side may lack.
_WRAPPERS = (
    *("model", "base_model", "language_model", "module"),
    *("transformer", "diffusion_model", "unet"),
)
# What torch.compile, checkpointing and FSDP put anywhere in a name, and DDP at its start.
_TORCH = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|_(checkpoint|fsdp)_wrapped_module)(\.|$)")
# transformers 5 took this level out of CLIP's text encoder.
_TEXT_MODEL = re.compile(r"^(text_encoder(?:_\d)?[._])text_model[._]")


def unwrapped(name: str) -> str:
    """The name without torch's wrappers."""
    while (shorter := _TORCH.sub("", name).removesuffix(".")) != name:
        name = shorter
    return name


@dataclass(frozen=True)
class Located:
    found: dict[str, str]
    missing: list[str]
    ambiguous: dict[str, list[str]]


def locate(
    wanted: Collection[str], known: Collection[str], prefix: str | None, flattened: bool = False
) -> Located:
    """`flattened`: the wanted names have "_" for ".", as kohya writes them."""

    def spell(name: str) -> str:
        return name.replace(".", "_") if flattened else name

    def attempts(plain: Callable[[str], str]) -> Iterator[list[dict[str, list[str]]]]:
        index, names = defaultdict(list), {name: plain(name) for name in wanted}
        for name in known:
            index[spell(plain(name))].append(name)

        def attempt(dropped: str, added: str) -> dict[str, list[str]]:
            dropped, added = spell(dropped), spell(added)
            # A head sits outside the wrapper, so it keeps its own name.
            return {
                name: match
                for name, own in names.items()
                if (match := index.get(added + own.removeprefix(dropped)) or index.get(own))
            }

        yield [attempt("", "")]
        wrappers = (*_WRAPPERS, prefix) if prefix else _WRAPPERS
        ours, theirs = _leads(names.values(), wrappers), _leads(map(plain, known), wrappers)
        yield [*(attempt(lead, "") for lead in ours), *(attempt("", lead) for lead in theirs)]
        # A text model's "model." is "model.language_model." within a multimodal one.
        yield [attempt(dropped, added) for dropped in ours for added in theirs]

    tried = []
    for more in chain(attempts(str), attempts(lambda n: _TEXT_MODEL.sub(r"\1", unwrapped(n)))):
        tried += more
        if max(map(len, tried)) == len(wanted):
            break
    most = max(map(len, tried))
    choices: dict[str, set[str]] = defaultdict(set)
    for matches in tried:
        for name, match in matches.items() if len(matches) == most else ():
            choices[name].update(match)
    best = next(matches for matches in tried if len(matches) == most)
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
