"""What torch's functions do with a tensor. Any that is not listed may read it and change it."""

from typing import Any

import torch


def _named(names: str) -> frozenset[Any]:
    """Each name as a function mode meets it: a method, a property's getter, or a function."""
    found = []
    for name in names.split():
        own = getattr(torch.Tensor, name, None)
        found.append(own if own is None or callable(own) else own.__get__)
        found.append(vars(torch).get(name))
    return frozenset(filter(callable, found))


# These look at no values, and make nothing that shares memory.
DESCRIBING = _named(
    "shape size ndim dim ndimension __len__ numel nelement stride storage_offset is_contiguous "
    "dtype itemsize element_size nbytes is_floating_point is_complex is_signed is_conj is_neg "
    "device get_device is_cpu is_cuda is_meta is_xpu is_mps layout is_sparse is_quantized "
    "is_nested is_mkldnn requires_grad grad grad_fn is_leaf retains_grad is_inference __hash__"
)
# Nor do these, but they are told by their name whether a tensor is to be trained.
MARKING = _named("requires_grad_") | {torch.Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
# These make a new tensor like their first argument, without its values.
IMITATING = _named(
    "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full"
)
ALWAYS_VIEWS = _named(
    "data detach T mT t transpose swapaxes swapdims permute movedim moveaxis narrow select "
    "squeeze unsqueeze view unflatten expand chunk split split_with_sizes tensor_split unbind"
)
MAYBE_VIEWS = _named("__getitem__ reshape flatten ravel contiguous")
# These take only the shape of their second argument.
VIEWS_AS = {
    torch.Tensor.view_as: torch.Tensor.view,
    torch.Tensor.reshape_as: torch.Tensor.reshape,
    torch.Tensor.expand_as: torch.Tensor.expand,
}
# These give their argument back, if it has the dtype and the device already.
CONVERTING = _named("to type_as cpu cuda float half bfloat16 double")
FILLING = _named("fill_ zero_")
# These need the values, but keep nothing that a swap would have to change.
INSPECTING = _named("equal allclose __repr__ __format__ is_pinned _version")
# These reach a whole storage, for code that no mode sees.
ADDRESSING = _named("data_ptr untyped_storage storage")
# And these make something that goes on reaching it.
EXPORTING = _named("numpy __array__ __dlpack__ __cuda_array_interface__")

COPY, SET_ITEM, GET_ITEM = torch.Tensor.copy_, torch.Tensor.__setitem__, torch.Tensor.__getitem__
SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def is_in_place(func: Any) -> bool:
    """Whether it may change even the shape of its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    return name == "__set__" or (name.endswith("_") and not name.endswith("__"))


def is_basic(index: object) -> bool:
    """Whether indexing with it makes a view."""
    if type(index) is tuple:
        return all(type(item) is not tuple and is_basic(item) for item in index)
    if type(index) is slice:
        return all(end is None or type(end) is int for end in (index.start, index.stop, index.step))
    return type(index) is int or index is None or index is ...
