"""What lies in a model's folder beside its weights."""

import re

from ..sources import Folder

TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state)([._-].*)?"
    r"|.*_optim_states\.pt|events\.out\.tfevents\..*"
)
_TORCH_WEIGHTS = re.compile(r"(?!\._).*\.(safetensors|bin|pth?|ckpt)")
# The model again, in another format or variant.
_COPY = re.compile(r"(((diffusion_)?pytorch_|openvino_)?model|consolidated)[.-].*")


def side_weights(folder: Folder, stem: str) -> list[str]:
    """Its weights files that are neither training state nor a form of the model, such as a head."""
    names = filter(_TORCH_WEIGHTS.fullmatch, folder.names())
    others = (name for name in names if not name.startswith((f"{stem}.", f"{stem}-")))
    return [n for n in others if not (_COPY.fullmatch(n) or TRAINING_STATE.fullmatch(n))]
