"""What only the stack can tell. Each answer chooses a route or a message, and never a value."""

import traceback

import torch

from .probes import find

_OWN_PACKAGES = ("mtc_loader", "PIL", "numpy", "torch")


def is_in_a_loader() -> bool:
    """Whether a DataLoader is fetching samples on this thread."""
    fetching = find(torch.utils.data, "_utils.fetch.__dict__")
    return any(frame.f_globals is fetching for frame, _ in traceback.walk_stack(None))


def outside_caller() -> str:
    """The name of the innermost running function that is not Pillow's, NumPy's, torch's or ours."""
    for frame, _ in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _OWN_PACKAGES:
            return str(getattr(frame.f_code, "co_qualname", frame.f_code.co_name))
    return "the loader"
