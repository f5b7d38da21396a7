"""Which stored tensor a model gets, where several names lead to one of its tensors."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations

import torch

from ...catalog import Catalog, TensorInfo
from ...errors import MismatchError, format_names, quote
from ...execute import Executor
from ...plan.moves import make_move
from ...plan.options import parse_options
from .skeleton import Skeleton


class Layers:
    """The base's catalog, and then each overlay's."""

    def __init__(self, catalogs: Sequence[Catalog]) -> None:
        self._catalogs = catalogs
        self._levels = {n: at for at, own in enumerate(catalogs[1:], 1) for n in own.tensors}
        self.beside = {name for own in catalogs for file in own.files for name in file.beside}

    def level(self, info: TensorInfo) -> int:
        return self._levels.get(info.name, 0)

    def settle(self, stored: dict[str, TensorInfo], skeleton: Skeleton) -> dict[str, TensorInfo]:
        """`stored`, less what an overlay replaces under another name."""
        kept = self._one_for_each_place(stored, skeleton)
        whole = {skeleton.becomes[key]: key for key in skeleton.as_is if key in kept}
        for key in [key for key in skeleton.routes if key not in skeleton.as_is]:
            names = skeleton.routes[key].names
            if key in kept and (others := [whole[name] for name in names if name in whole]):
                is_below = all(self.level(kept[key]) < self.level(kept[other]) for other in others)
                if not is_below or len(others) < len(names):
                    raise _clash(kept[others[0]], kept[key], skeleton.becomes[others[0]])
                del kept[key]
        if not self._levels:
            return kept
        for names in skeleton.model.ties:
            levels = {whole[name]: self.level(kept[whole[name]]) for name in names if name in whole}
            stale = [key for key, level in levels.items() if level < max(levels.values())]
            spellings = [stored[k].name for k in skeleton.as_is if skeleton.becomes[k] in names]
            if stale and not self._are_stored_untied(spellings):
                kept = {key: info for key, info in kept.items() if key not in stale}
        if not skeleton.is_quantised:  # there, only transformers knows the names of the scales
            self._refuse_unused(kept, skeleton)
        return kept

    def _one_for_each_place(
        self, stored: dict[str, TensorInfo], skeleton: Skeleton
    ) -> dict[str, TensorInfo]:
        places: dict[Hashable, list[str]] = defaultdict(list)
        for key in stored:
            places[_place(key, skeleton)].append(key)
        kept = dict(stored)
        for keys in (keys for keys in places.values() if len(keys) > 1):
            keys.sort(key=lambda key: self.level(stored[key]))
            loser, winner = stored[keys[-2]], stored[keys[-1]]
            if self.level(loser) == self.level(winner) and keys[0] in skeleton.becomes:
                raise _clash(loser, winner, skeleton.becomes[keys[0]])
            for key in keys:
                del kept[key]
            # Under the base's name, since transformers stacks parts in the order of their names.
            kept[keys[0]] = winner
        return kept

    def _are_stored_untied(self, names: list[str]) -> bool:
        """Whatever the config says, transformers does not tie tensors that differ."""
        for catalog in self._catalogs:
            infos = [catalog.tensors[name] for name in names if name in catalog.tensors]
            if len(infos) > 1:
                loaded = Executor().load(
                    [make_move(info.name, info) for info in infos], parse_options()
                )
                if not all(torch.equal(*pair) for pair in combinations(loaded.values(), 2)):
                    return True
        return False

    def _refuse_unused(self, kept: dict[str, TensorInfo], skeleton: Skeleton) -> None:
        unused = {k for k in kept if k not in skeleton.becomes and self.level(kept[k])}
        # A whole checkpoint, as an overlay, repeats the leftovers that transformers expects.
        expected = unused - skeleton.reported(unexpected=unused)[1]
        repeated = {key for key in expected if key in self._catalogs[0].tensors}
        self.refuse({key: kept[key] for key in sorted(unused - repeated)})

    def refuse(self, unused: Mapping[str, TensorInfo]) -> None:
        """Raises for those of these that are an overlay's."""
        if infos := [i for i in unused.values() if self.level(i) and i.name not in self.beside]:
            raise MismatchError(
                f"The overlay {infos[0].file} holds {format_names([i.name for i in infos])}, which "
                "the model does not use. Give each the model's name with rename=, or None to "
                "leave it out."
            )


def _place(key: str, skeleton: Skeleton) -> Hashable:
    """Equal for names that fill the same elements."""
    if key not in skeleton.becomes:
        return None, key.removeprefix(f"{skeleton.prefix}.")
    if key in skeleton.as_is:
        return skeleton.becomes[key]
    return (
        skeleton.becomes[key],
        skeleton.routes[key].pattern,
        *re.findall(r"\.(\d+)(?=\.)", f".{key}"),
    )


def _clash(first: TensorInfo, second: TensorInfo, name: str) -> MismatchError:
    return MismatchError(
        f"{quote(first.name)} in {first.file} and {quote(second.name)} in {second.file} both go "
        f"into the model's {quote(name)}. Leave one out, by renaming it to None with rename=."
    )
