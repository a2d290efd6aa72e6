"""Finds the files of a checkpoint, and merges what they hold."""

import contextlib
import io
import json
import os
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from .. import _compat
from .reading import Input

File = str | os.PathLike[str] | IO[bytes]
Checkpoint = File | Sequence[File]

_INDEX = re.compile(r".*\.index(\..+)?\.json", re.DOTALL)
_OTHER_FRAMEWORKS = re.compile(r"\.(h5|msgpack)\.index")
_NUMBERED = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# What Hugging Face's libraries call a model, beside files such as optimizer.pt.
_WHOLE_MODELS = ("model", "pytorch_model", "diffusion_pytorch_model")
_MODELS = (*_WHOLE_MODELS, "adapter_model")
_LARGEST_INDEX = 1 << 28
_DROPPED = (
    "the index puts {!r} in {}, which lacks it. If it is tied to another weight, use load_into() "
    "with a model that has this tie, or pass the list of the shards"
)
_DISTRIBUTED = "{} is from torch.distributed.checkpoint. Load it with dcp.load"


class Shards(NamedTuple):
    sources: list[Input]
    #: For each source, the keys that an index says it holds.
    promised: list[list[str]]

    def merge(self, contents: list[Any]) -> Any:
        """The content of a lone file can be anything."""
        if len(contents) == 1 and not self.promised[0]:
            return contents[0]
        merged, dropped = self.merge_with_gaps(contents)
        for error in dropped.values():
            raise error
        return merged

    def merge_with_gaps(self, contents: list[Any]) -> tuple[dict[Any, Any], dict[Any, Exception]]:
        """Also returns the error for each key that the index lists and no shard holds."""
        chosen: dict[Any, Input] = {}
        for source, keys, content in zip(self.sources, self.promised, contents, strict=True):
            if not isinstance(content, Mapping):
                kind = type(content).__name__
                raise ValueError(f"cannot load {source.name}: it holds a {kind}, and not a dict")
            chosen |= dict.fromkeys(keys, source)
        listed, items = set(chosen), []
        for source, content in zip(self.sources, contents, strict=True):
            for key, value in content.items():
                if chosen.setdefault(key, source) is source:
                    items.append((key, value))
                elif key not in listed:  # Otherwise the index has decided.
                    raise ValueError(f"{key!r} is in both {chosen[key].name} and {source.name}")
        is_ordered = any(isinstance(content, OrderedDict) for content in contents)
        merged = _compat.checkpoints.with_versions(OrderedDict(items), contents)
        dropped: dict[Any, Exception] = {
            key: ValueError(_DROPPED.format(key, source.name))
            for key, source in chosen.items()
            if key not in merged
        }
        return merged if is_ordered else dict(merged), dropped


def open_all(f: Checkpoint, stack: contextlib.ExitStack) -> Shards:
    files = _files_of(f)
    sources = [_open(file, stack) for file, _ in files]
    if isinstance(f, (str, os.PathLike)) and not files[0][1] and _holds_json(sources[0]):
        files = _read_index(Path(sources[0].name))
        sources = [_open(file, stack) for file, _ in files]
    return Shards(sources, [keys for _, keys in files])


def _holds_json(source: Input) -> bool:
    """The first byte of a safetensors file may be a brace too, but zeros follow it."""
    head = source.read(0, min(source.size, 64))
    text = head.decode(json.detect_encoding(head), errors="replace")
    return source.direct and text.lstrip().startswith("{") and "\0" not in text


def _open(file: Any, stack: contextlib.ExitStack) -> Input:
    if isinstance(file, (str, os.PathLike)):
        name = os.fsdecode(file)
        return Input.of_path(stack.enter_context(open(name, "rb")), name)  # noqa: PTH123
    if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
        raise TypeError(f"f must be a path or a binary file object, got {type(file).__name__}")
    return Input.of_object(file, str(getattr(file, "name", f"<{type(file).__name__}>")))


def _files_of(f: Any) -> list[tuple[Any, list[str]]]:
    if isinstance(f, (list, tuple)):
        if not f:
            raise ValueError("the list of files to load is empty")
        return [(file, []) for file in f]
    if not isinstance(f, (str, os.PathLike)):
        return [(f, [])]
    name = os.fsdecode(f)
    if os.path.isdir(name):  # noqa: PTH112  A Path would add a tenth to a small file's load.
        name = str(_checkpoint_in(Path(name)))
    if name.endswith(".distcp"):
        raise ValueError(_DISTRIBUTED.format(name))
    is_index = name.endswith(".json") and _INDEX.fullmatch(Path(name).name)
    return _read_index(Path(name)) if is_index else [(name, [])]


def _checkpoint_in(folder: Path) -> Path:
    # A link whose target is gone counts, so that it is reported.
    names = sorted(x.name for x in folder.iterdir() if x.name[0] != "." and not x.is_dir())
    indexes = [x for x in names if _INDEX.fullmatch(x) and not _OTHER_FRAMEWORKS.search(x)]
    weights = [name for name in names if name.endswith(_WEIGHTS)]
    found = indexes or weights
    found = [name for name in found if name.partition(".")[0] in _MODELS] or found
    if indexes:
        wholes = [name for name in weights if name.rpartition(".")[0] in _WHOLE_MODELS]
        found = _rivals(folder, found, wholes) if len(found + wholes) > 1 else found
    is_model = any(name.partition(".")[0] in _MODELS for name in found)
    if not is_model and any(name.endswith(".distcp") for name in names):
        raise ValueError(_DISTRIBUTED.format(folder))
    if not found:
        kinds = ", ".join(_WEIGHTS)
        raise FileNotFoundError(f"{folder} holds no *.index.json, and no file ending in {kinds}")
    if not indexes and any(map(_NUMBERED.search, found)):
        raise ValueError(f"{folder} has shards but no index. Pass a list of them: {found}")
    if len(found) > 1:
        raise ValueError(f"{folder} holds several checkpoints. Pass one of them: {found}")
    return folder / found[0]


def _rivals(folder: Path, indexes: list[str], wholes: list[str]) -> list[str]:
    """The names that could each be the folder's checkpoint.

    `save_pretrained` leaves an earlier index or model in place, and a download of one format
    often brings the other's index. So an index counts only with a shard. It hides its shards, and
    the whole model of its own name.
    """
    try:
        shards = {name: [path for path, _ in _read_index(folder / name)] for name in indexes}
    except ValueError:
        return indexes
    present = [name for name in indexes if any(map(os.path.lexists, shards[name]))]
    hidden = {path for paths in shards.values() for path in paths}
    hidden |= {folder / name.removesuffix(".index.json") for name in present}
    return present + [name for name in wholes if folder / name not in hidden] or indexes


def _read_index(path: Path) -> list[tuple[Path, list[str]]]:
    """Lists the shards and their keys. They lie beside `path`, even if that is a link."""
    if path.stat().st_size > _LARGEST_INDEX:
        raise ValueError(f"cannot load {path}: an index may hold at most 256 MiB")
    try:
        index = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"cannot load {path}: it is not JSON: {error}") from error
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not homes or not isinstance(homes, dict) or not all(type(x) is str for x in homes.values()):
        raise ValueError(f"cannot load {path}: it has no weight_map from keys to file names")
    paths = {name: PurePosixPath(name) for name in set(homes.values())}
    shards: dict[PurePosixPath, list[str]] = {shard: [] for shard in paths.values()}
    keys_in = {name: shards[shard] for name, shard in paths.items()}
    for key, name in homes.items():
        keys_in[name].append(key)
    for shard in shards:
        if shard.is_absolute() or ".." in shard.parts or not shard.parts or "\0" in str(shard):
            raise ValueError(f"cannot load {path}: the shard {str(shard)!r} is outside its folder")
    return [(path.parent / shard, shards[shard]) for shard in sorted(shards)]
