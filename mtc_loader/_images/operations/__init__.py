"""The functions that can be recorded. Each module has the recording, the replay and the examples of
the operations whose arithmetic is in the C++ header of the same name.
"""

from .. import files  # noqa: F401  It has the replay of a file.
from ..stand_ins import Recorder
from . import affine, blur, channels, crop, enhance, hue, output, resize, tables

RECORDER = Recorder(
    [
        x
        for each in (affine, blur, channels, crop, enhance, hue, output, resize, tables)
        for x in each.PLACES
    ]
)
