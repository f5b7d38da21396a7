"""Lets SGLang start without the packages that it imports, but never calls, to serve text on a CPU.

`make test-sglang` installs this file in its environment, with a .pth file that imports it, since
SGLang spawns its schedulers. Every name can be imported from a faked package. A call raises.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

FAKED = (
    "sgl_kernel.",
    "torchvision.",
    "soundfile.",
    "sglang.srt.multimodal.exact_gpu_image_preprocess.",
)


def _member(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return FakeName(f"{owner.__name__}.{name}", (), {})


class FakeName(type):
    """A class, because SGLang also derives from such names and writes them in annotations."""

    __getattr__ = _member

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} has no build for the CPU, and the tests fake it")


class FakeModule(ModuleType):
    __getattr__ = _member


class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if not f"{name}.".startswith(FAKED):
            return None
        # transformers would call a torchvision that it found, so the nearest importer decides.
        frame = sys._getframe()
        while frame is not None:
            importer = frame.f_globals.get("__name__", "").split(".")[0]
            if importer == "transformers":
                break
            if importer == "sglang":
                return ModuleSpec(name, cls, is_package=True)
            frame = frame.f_back
        return None

    @staticmethod
    def create_module(spec):
        if spec.name == "torchvision":
            import transformers.utils

            # It remembers its first answer, which has to come before the fake is in sys.modules.
            transformers.utils.is_torchvision_available()
        return FakeModule(spec.name)

    @staticmethod
    def exec_module(module):
        pass


sys.meta_path.insert(0, Finder)
