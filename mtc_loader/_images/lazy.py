"""A PIL image whose pixels have not been made."""

import operator
from typing import Any

from PIL import Image

from .. import _compat
from . import demand
from .disguise import Disguised
from .replay import MODE, replay_image
from .steps import Blob, Steps, operation

#: Before Pillow 11, an image's pixels are an attribute that cannot be made on demand.
CAN_BE_LAZY = isinstance(getattr(Image.Image, "im", None), property)
_LONGEST_SIDE = 65535
_MOST_PIXELS = 1 << 28

Size = tuple[int, int]


class LazyImage(Image.Image, metaclass=Disguised):
    """An RGB image that is made when its pixels are first read, and is ordinary from then on.

    `operations` gives it the methods that return another such image.
    """

    plain_class = Image.Image

    def __init__(self, steps: Steps, size: Size, info: dict[Any, Any]) -> None:
        super().__init__()
        self._mode, self._size, self.info = "RGB", size, info
        self.recorded_steps = steps

    def is_pending(self) -> bool:
        return self._im is None

    def make_pixels(self) -> None:
        steps = self.recorded_steps
        if self.is_pending():
            pixels = replay_image(steps).im
            if self.is_pending():  # Another thread may have been quicker.
                self.im = pixels

    @property
    def im(self) -> Any:
        if self.is_pending() and demand.is_noted():
            caller = _compat.callers.outside_caller()
            demand.note(f"Pillow made images whose pixels were read by {caller}().")
        self.make_pixels()
        return super().im

    @im.setter
    def im(self, pixels: Any) -> None:
        self._im, self.recorded_steps = pixels, ()

    def load(self) -> Any:
        return self.im.pixel_access(self.readonly)

    def copy(self) -> Image.Image:
        return then(self, self.size, ()) if self.is_pending() else super().copy()

    __copy__ = copy

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if mode == "RGB" and not args and not kwargs:
            return self.copy()
        return super().convert(mode, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        def facts(image: Any) -> tuple[Any, ...]:
            return image.mode, image.size, image.info, image.getpalette(), image.tobytes()

        return type(other) == Image.Image and facts(self) == facts(other)  # noqa: E721

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Image.Image, (), self.__getstate__()


def _from_pixels(_image: None, blob: Blob, width: int, height: int) -> Image.Image:
    return Image.frombytes("RGB", (width, height), blob.data, "raw", "RGBX")


_PIXELS = operation("pixels", _from_pixels)


def is_pending(image: object) -> bool:
    return type(image) is LazyImage and image.is_pending()


def is_recordable(image: Any) -> bool:
    """Whether `steps_of` may be asked for this object's steps.

    Pillow's operations each treat a transparent colour in their own way, so such an image is not.
    """
    cls = type(image)
    if cls is LazyImage and image.is_pending():
        return "transparency" not in image.info
    is_stock = cls is LazyImage or (issubclass(cls, Image.Image) and cls.__module__[:4] == "PIL.")
    if not (CAN_BE_LAZY and MODE.is_recording and is_stock and image.mode == "RGB"):
        return False
    if cls is not Image.Image:
        image.load()  # This can change the size of an image that has just been opened.
    return image.mode == "RGB" and fits(*image.size) and "transparency" not in image.info


def fits(width: int, height: int) -> bool:
    """Whether an image of this size can be deferred. Pillow may object to a huge one."""
    pixels, most = width * height, Image.MAX_IMAGE_PIXELS or _MOST_PIXELS
    has_sides = 0 < width <= _LONGEST_SIDE and 0 < height <= _LONGEST_SIDE
    return has_sides and pixels <= most and pixels <= _MOST_PIXELS


def size_of(size: Any) -> Size:
    """Raises an error for anything but a width and a height that can be deferred."""
    width, height = map(operator.index, size)
    if not fits(width, height):
        raise ValueError
    return width, height


def steps_of(image: Any) -> Steps:
    """For an image that has pixels, the one step holds a copy of them."""
    if type(image) is LazyImage and (steps := image.recorded_steps) and image.is_pending():
        return steps
    return ((_PIXELS, Blob(image.tobytes("raw", "RGBX")), image.size),)


def then(image: Any, size: Size, steps: Steps, keeps_info: bool = True) -> LazyImage:
    """The image that these further steps make."""
    return LazyImage(steps_of(image) + steps, size, image.info.copy() if keeps_info else {})
