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

_INDEX = re.compile(r".*\.index(\.\w+)?\.json", re.DOTALL)
_OTHER_FRAMEWORKS = re.compile(r"\.(h5|msgpack)\.index")
_NUMBERED = re.compile(r"-\d+-of-(?!0*1\.)\d+\.")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# What Hugging Face's libraries call a model, beside files such as optimizer.pt.
_WHOLE_MODELS = ("model", "pytorch_model", "diffusion_pytorch_model")
_MODELS = (*_WHOLE_MODELS, "adapter_model")
_LARGEST_INDEX = 1 << 28


class Shards(NamedTuple):
    sources: list[Input]
    #: For each source, the keys that an index says it holds.
    promised: list[list[str]]

    def merge(self, contents: list[Any], as_dict: bool = False) -> Any:
        """The content of a lone file can be anything, unless it is wanted `as_dict`."""
        if len(contents) == 1 and not as_dict and not self.promised[0]:
            return contents[0]
        homes: dict[Any, Input] = {}
        for source, keys, content in zip(self.sources, self.promised, contents, strict=True):
            if not isinstance(content, Mapping):
                kind = type(content).__name__
                raise ValueError(f"cannot load {source.name}: it holds a {kind}, and not a dict")
            for key in content:
                if homes.setdefault(key, source) is not source:
                    raise ValueError(f"{key!r} is in both {homes[key].name} and {source.name}")
            if absent := [key for key in keys if key not in content]:
                raise ValueError(f"the index puts {absent[0]!r} in {source.name}, which lacks it")
        items = [item for content in contents for item in content.items()]
        if not any(isinstance(content, OrderedDict) for content in contents):
            return dict(items)
        return _compat.checkpoints.with_versions(OrderedDict(items), contents)


def open_all(f: Checkpoint, stack: contextlib.ExitStack) -> Shards:
    files = _files_of(f)
    return Shards([_open(file, stack) for file, _ in files], [keys for _, keys in files])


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
