"""Every use of another library's private name.

Each function looks its names up when it is called, and says so in its result where one is missing.
Its caller then takes a plain route. No library is imported here but torch: another one's objects
can only turn up once the program has imported it.
"""

import functools
import inspect
import multiprocessing
import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import IO, Any, NamedTuple

import torch

_STATEFUL_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
_LOOP_KINDS = ("fit", "evaluation", "prediction")
_NEEDS_SAMPLER = "_requires_distributed_sampler"
# The methods of a loader's iterator that see a batch. One without workers has the first two.
_RECEIVERS = ("__next__", "_next_data", "_process_data", "_get_data", "_try_get_data")
_DELIVER = "_process_data"
_MISSING: Any = object()


def _attribute(owner: object, name: str) -> Any:
    """The only place that reads a name, so that a test can take any of them away."""
    return getattr(owner, name, _MISSING)


def _find(owner: object, path: str, default: Any = None) -> Any:
    for name in path.split("."):
        if (owner := _attribute(owner, name)) is _MISSING:
            return default
    return owner


def _has(owner: object, *paths: str) -> bool:
    return all(_find(owner, path, _MISSING) is not _MISSING for path in paths)


@functools.lru_cache(maxsize=8)
def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def loaded(module: str, path: str) -> Any:
    """A name from a module that the program has imported, or None."""
    return _find(sys.modules[module], path) if sys.modules.get(module) else None


def is_unpatched(cls: type, name: str) -> bool:
    """Whether the method was written in its class's module. A proxy would claim that too."""
    method = _find(cls, name)
    return type(method) is FunctionType and method.__globals__ is vars(sys.modules[cls.__module__])


def _has_stock_method(instance: object, name: str) -> bool:
    return name not in vars(instance) and is_unpatched(type(instance), name)


# Tensors and containers


def pytree() -> Any:
    """PyTorch's registry of containers, or None."""
    module = _find(torch.utils, "_pytree")
    names = ("SUPPORTED_NODES", "GetAttrKey", "MappingKey", "register_pytree_node")
    return module if _has(module, *names, "tree_map", "tree_map_only") else None


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The indices and values of a sparse COO tensor. The public methods need a coalesced one."""
    methods = [_find(tensor, "_indices"), _find(tensor, "_values")]
    return None if None in methods else [method() for method in methods]


def flattens_whole(index: object) -> bool:
    """For PyG's indices: whether `__tensor_flatten__` names every tensor that `.to()` moves."""
    has_transpose = hasattr(index, "sort_order")
    caches = _find(index, "_T_index", [_MISSING]) if has_transpose else []
    return _has(index, "__tensor_flatten__") and all(cache is None for cache in caches)


def shared_bytes(count: int) -> torch.Tensor:
    """A new tensor that a worker can send without another copy, as `default_collate` makes it."""
    new_shared = _find(torch.UntypedStorage, "_new_shared")
    storage = new_shared(count) if new_shared else torch.UntypedStorage(count)
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def keep_gpu_busy(cycles: int) -> None:
    """Occupies the current stream, for a time in proportion to `cycles`."""
    if sleep := _find(torch.cuda, "_sleep"):
        sleep(cycles)
    else:
        torch.ones(2, cycles // 256 + 1, device="cuda").cumsum(1)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> list[torch.Tensor]:
    """PyTorch's quickest way to write many tensors. Returns the targets."""
    if copy_all := _find(torch, "_foreach_copy_"):
        copy_all(targets, sources, non_blocking=True)
        return targets
    return [x.copy_(y, non_blocking=True) for x, y in zip(targets, sources, strict=True)]


# Checkpoints

_LOAD_PARAMETERS = {"pickle_file", "overall_storage", "weights_only", "pickle_load_args"}
_MODULE_PARTS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def archive_loader() -> Callable[[IO[bytes], torch.device, bool, Any], Any] | None:
    """What `torch.load` unpickles a zip archive with, over storages that the caller provides."""
    load, reader = _find(torch.serialization, "_load"), _find(torch, "_C.PyTorchFileReader")
    restricted = _find(torch, "_weights_only_unpickler")
    if None in (load, reader, restricted):
        return None
    parameters = _parameters_of(load)
    # A parameter that we do not know may switch on a check that we would skip.
    is_known = set(parameters[3:]) <= _LOAD_PARAMETERS and "overall_storage" in parameters
    if parameters[:3] != ["zip_file", "map_location", "pickle_module"] or not is_known:
        return None

    def unpickle(file: IO[bytes], device: torch.device, weights_only: bool, storages: Any) -> Any:
        module = restricted if weights_only else pickle
        checks = {"weights_only": weights_only} if "weights_only" in parameters else {}
        return load(
            reader(file), device, module, overall_storage=storages, encoding="utf-8", **checks
        )

    return unpickle


#: What a pickle can call without anything reading a tensor's values. Any other call is waited for.
BLIND_CALLS = frozenset(
    {f"torch._utils _rebuild_{kind}" for kind in ("parameter", "tensor_v2", "tensor_v3")}
    | {"_codecs encode"}
)


def with_versions(state: Any, parts: list[Any]) -> Any:
    """Gives a state dict the versions of the modules, as they were saved with its parts."""
    if versions := [each for part in parts if (each := _find(part, "_metadata")) is not None]:
        state._metadata = OrderedDict(item for each in versions for item in each.items())
    return state


def loads_as_stock(model: torch.nn.Module) -> bool:
    """Whether the model's `load_state_dict` is PyTorch's own, and nobody has patched Module."""
    names = ("load_state_dict", "_load_from_state_dict")
    is_inherited = _find(model.load_state_dict, "__func__") is torch.nn.Module.load_state_dict
    return is_inherited and all(is_unpatched(torch.nn.Module, name) for name in names)


class Loading(NamedTuple):
    """What `load_state_dict` does with one module, by the keys in a state dict."""

    tensors: dict[str, torch.Tensor]
    children: dict[str, Any]
    #: Whether loading this module runs a hook, or other code that we do not know.
    is_hooked: bool
    extra_state: str | None
    optional: set[str]


def loading_of(module: torch.nn.Module, prefix: str, state: object) -> Loading:
    stock = _find(torch.nn.Module, "_load_from_state_dict")
    suffix = _find(torch.nn.modules.module, "_EXTRA_STATE_KEY_SUFFIX")
    parts = [_attribute(module, name) for name in (*_MODULE_PARTS, *_LOAD_HOOKS)]
    if stock is None or suffix is None or any(part is _MISSING for part in parts):
        named = module.state_dict(prefix=prefix, keep_vars=True).items()
        return Loading({k: x for k, x in named if torch.is_tensor(x)}, {}, True, None, set())
    parameters, buffers, passing, children, *hooks = parts
    own = [*parameters.items(), *(item for item in buffers.items() if item[0] not in passing)]
    tensors = {prefix + name: tensor for name, tensor in own if tensor is not None}
    method = _attribute(_attribute(module, "_load_from_state_dict"), "__func__")
    # Batch norm's own loading method only adds the counter that its first version lacked.
    is_norm = method is not stock and method is _find(torch.nn.BatchNorm1d, "_load_from_state_dict")
    optional = set()
    counts = is_norm and module.track_running_stats
    if counts and (_find(state, "_metadata", {}).get(prefix[:-1], {}).get("version") or 1) < 2:
        optional = {f"{prefix}num_batches_tracked"}
    is_hooked = any(hooks) or not (method is stock or is_norm)
    has_extra = type(module).set_extra_state is not torch.nn.Module.set_extra_state
    return Loading(tensors, children, is_hooked, prefix + suffix if has_extra else None, optional)


# DataLoaders


class Collation(NamedTuple):
    """The parts of `default_collate`."""

    collate: Callable[..., Any]
    handlers: dict[Any, Callable[..., Any]]
    stack: Callable[..., Any]
    #: The handlers that come with PyTorch. None of them reads a stack that it has asked for.
    stock_handlers: list[Callable[..., Any]]


def collation() -> Collation | None:
    module = _find(torch.utils.data, "_utils.collate")
    kinds = ("tensor", "numpy_array", "numpy_scalar", "float", "int", "str")
    names = ("collate", "default_collate_fn_map", *(f"collate_{kind}_fn" for kind in kinds))
    collate, handlers, *stock = parts = [_find(module, name) for name in names]
    return None if None in parts else Collation(collate, handlers, stock[0], stock)


def worker_loops() -> list[Callable[..., Any]]:
    """The functions that put what `collate_fn` returns into their `data_queue`, unread."""
    loops = (
        _find(torch.utils.data, "_utils.worker._worker_loop"),
        loaded("torchdata.stateful_dataloader.worker", "_worker_loop"),
    )
    return [loop for loop in loops if loop is not None]


def worker_arguments(target: object, args: tuple[Any, ...]) -> dict[str, Any] | None:
    """A known worker loop's arguments by name, with `collate_fn` and `data_queue` among them."""
    for loop in worker_loops():
        names = list(inspect.signature(loop).parameters)[: len(args)] if loop is target else []
        if len(names) == len(args) and {"collate_fn", "data_queue"} <= set(names):
            return dict(zip(names, args, strict=True))
    return None


def own_worker_arguments() -> dict[str, Any] | None:
    """The `worker_arguments` of this process, or None if it is no known worker."""
    process = multiprocessing.current_process()
    return worker_arguments(_find(process, "_target"), _find(process, "_args", ()))


def _worker_iterator_classes() -> tuple[Any, Any]:
    return (
        _find(torch.utils.data.dataloader, "_MultiProcessingDataLoaderIter"),
        loaded(_STATEFUL_LOADER, "_StatefulMultiProcessingDataLoaderIter"),
    )


def is_worker_iterator(iterator: object) -> bool:
    """Whether it is exactly a stock iterator over workers. A subclass may read their batches."""
    return type(iterator) in _worker_iterator_classes()


def is_workerless_iterator(iterator: object) -> bool:
    return type(iterator) in (
        _find(torch.utils.data.dataloader, "_SingleProcessDataLoaderIter"),
        loaded(_STATEFUL_LOADER, "_StatefulSingleProcessDataLoaderIter"),
    )


def is_loaders_iterator(iterator: object) -> bool:
    return is_worker_iterator(iterator) or is_workerless_iterator(iterator)


def workers_are_processes(iterator: object) -> bool:
    workers = _find(iterator, "_workers") if is_worker_iterator(iterator) else None
    return bool(workers) and all(isinstance(worker, BaseProcess) for worker in workers or ())


def kept_iterator(loader: object) -> Any:
    """The iterator that a loader with persistent workers uses for every epoch, or None."""
    return _find(loader, "_iterator")


class _Delivery:
    """Takes the place of `_process_data`, through which an iterator over workers delivers."""

    def __init__(self, iterator: Any, change: Callable[[Any], Any]) -> None:
        self._iterator = weakref.ref(iterator)  # A cycle would keep the workers past a `break`.
        self._change = change
        self.users_hook = vars(iterator).get(_DELIVER)

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.users_hook is not None:
            return self.users_hook(self._change(batch), *args, **kwargs)
        iterator = self._iterator()
        return _find(type(iterator), _DELIVER)(iterator, self._change(batch), *args, **kwargs)


def change_deliveries(iterator: object, change: Callable[[Any], Any]) -> None:
    """Has an iterator over workers deliver `change(batch)`. A second call does nothing."""
    if is_worker_iterator(iterator) and type(vars(iterator).get(_DELIVER)) is not _Delivery:
        vars(iterator)[_DELIVER] = _Delivery(iterator, change)


def error_for_delivery() -> Any:
    """The error being handled, in the form that a loader raises in its batch's place."""
    wrapper = _find(torch.utils.data, "_utils.worker.ExceptionWrapper")
    if wrapper is None:
        raise
    return wrapper(where="while pinning a batch")


def _are_unpatched(cls: Any, names: tuple[str, ...]) -> bool:
    base = _find(torch.utils.data.dataloader, "_BaseDataLoaderIter")
    is_known = cls is not None and base is not None and is_unpatched(base, "__next__")
    return is_known and all(is_unpatched(cls, name) for name in names)


def hands_on_unread(iterator: object) -> bool:
    """Whether this is a loader's own iterator, and nobody has hooked a method that sees a batch."""
    names = _RECEIVERS if is_worker_iterator(iterator) else _RECEIVERS[:2]
    is_stock = is_loaders_iterator(iterator) and _are_unpatched(type(iterator), names)
    hooks = [vars(iterator)[name] for name in names if name in vars(iterator)] if is_stock else []
    return is_stock and all(type(x) is _Delivery and x.users_hook is None for x in hooks)


def worker_iterators_are_stock() -> bool:
    """Whether iterators over workers that are made from now on will hand batches on unread."""
    torchs, stateful = _worker_iterator_classes()
    is_stock = stateful is None or _are_unpatched(stateful, _RECEIVERS)
    return is_stock and _are_unpatched(torchs, _RECEIVERS)


class Workers(NamedTuple):
    """The workers of a StatefulDataLoader, which unpickle what is put in their task queues."""

    processes: list[Any]
    tasks: list[Any]
    #: The thread that receives their results and pins them, if there is one.
    pinner: Any


def stateful_workers(iterator: object) -> Workers | None:
    is_known = type(iterator) is loaded(_STATEFUL_LOADER, "_StatefulMultiProcessingDataLoaderIter")
    if not (
        is_known and workers_are_processes(iterator) and _has(iterator, "_index_queues", _DELIVER)
    ):
        return None
    paths = ("_workers", "_index_queues", "_pin_memory_thread")
    return Workers(*(_find(iterator, path) for path in paths))


def is_signal(result: object) -> bool:
    """Whether a worker's result is an error or the end of its data, and no batch."""
    worker = _find(torch.utils.data, "_utils.worker")
    kinds = _find(worker, "ExceptionWrapper"), _find(worker, "_IterableDatasetStopIteration")
    return None in kinds or isinstance(result, kinds)


class Fetching(NamedTuple):
    """What makes an iterator's batches: `fetcher.fetch(indices)` collates those samples."""

    fetcher: Any
    dataset: Any
    collate_fn: Any


def fetching_of(iterator: object) -> Fetching | None:
    """None unless the iterator has no workers, and fetches batches of samples by their indices."""
    fetcher: Any = _find(iterator, "_dataset_fetcher") if is_workerless_iterator(iterator) else None
    is_stock = type(fetcher) is _find(torch.utils.data, "_utils.fetch._MapDatasetFetcher")
    is_known = is_stock and _has(fetcher, "fetch", "dataset", "collate_fn")
    if is_known and _has_stock_method(fetcher, "fetch") and _find(fetcher, "auto_collation"):
        return Fetching(fetcher, fetcher.dataset, fetcher.collate_fn)
    return None


def replace_fetcher(iterator: Any, fetcher: object) -> None:
    """Replaces the fetcher of an iterator that has a `Fetching`."""
    iterator._dataset_fetcher = fetcher


def replace_index_batches(iterator: Any, make: Callable[[Any], Any]) -> None:
    """Has a fresh iterator without workers take its indices from `make(its batch sampler)`."""
    sampler, batches = _find(iterator, "_index_sampler"), _find(iterator, "_sampler_iter")
    is_stock = type(sampler) is torch.utils.data.BatchSampler and inspect.isgenerator(batches)
    is_its_own = is_stock and inspect.getgeneratorlocals(batches).get("self") is sampler
    if is_its_own and inspect.getgeneratorstate(batches) == inspect.GEN_CREATED:
        iterator._sampler_iter = make(sampler)


def index_reader(iterator: object) -> Callable[[], Any] | None:
    """The method that gives the next batch's indices, for PyTorch's own iterator without workers.

    The iterator's `next()` only fetches those, counts the batch and names a profiler range.
    """
    is_torchs = type(iterator) is _find(torch.utils.data.dataloader, "_SingleProcessDataLoaderIter")
    if is_torchs and _has_stock_method(iterator, "_next_index"):
        return _find(iterator, "_next_index")  # type: ignore[no-any-return]
    return None


def loaders_pinning() -> Callable[[Any], Any] | None:
    """The function that a DataLoader pins its batches with."""
    return _find(torch.utils.data, "_utils.pin_memory.pin_memory")  # type: ignore[no-any-return]


def take_over_pinning(iterator: Any) -> Callable[[Any], Any] | None:
    """Stops an iterator without workers from pinning. Returns the function that it pinned with."""
    pin = loaders_pinning()
    if pin is None or not is_workerless_iterator(iterator) or not _find(iterator, "_pin_memory"):
        return None
    iterator._pin_memory = False
    return pin


# torchdata's nodes

MAPPERS_CONTEXT = "_mp_context"


def iterator_attribute(wrapper: object) -> str | None:
    """Where an IterableWrapper keeps the iterator of its iterable."""
    return "_it" if _has(wrapper, "_it") else None


def process_mapper(node: object) -> Any:
    """The part of a ParallelMapper that starts processes from its `MAPPERS_CONTEXT`, or None."""
    cls = loaded("torchdata.nodes.map", "_ParallelMapperImpl")
    for path in ("_it", "_it.source"):
        part = _find(node, path)
        if type(part) is cls and part.method == "process" and _has(part, MAPPERS_CONTEXT):
            return part
    return None


def mapper_arguments(target: Any, args: tuple[Any, ...]) -> dict[str, Any] | None:
    """A ParallelMapper process's arguments by name. It queues what `udf` returns, unread."""
    loop = loaded("torchdata.nodes._apply_udf", "_apply_udf")
    names = list(inspect.signature(loop).parameters) if loop and loop is target else []
    is_known = len(names) == len(args) and "udf" in names
    return dict(zip(names, args, strict=True)) if is_known else None


# Lightning and Fabric


def fabric_attributes(loader: object) -> tuple[str, str] | None:
    """Where a Fabric loader keeps its inner loader and its device. None for any other object."""
    for package in ("lightning.fabric", "lightning_fabric"):
        cls = loaded(f"{package}.wrappers", "_FabricDataLoader")
        if cls and isinstance(loader, cls) and _has(loader, "_dataloader", "_device"):
            return "_dataloader", "_device"
    return None


class SetUpSteps(NamedTuple):
    """What a Trainer does with a loader before any hook sees it, as owners and names."""

    #: The functions that call `iter()` as a trial. Each takes `(loader, ...)`.
    trials: list[tuple[Any, str]]
    #: The method that adds a sampler where one is needed. It takes `(connector, loader, ...)`.
    preparing: tuple[Any, str]
    #: The function that makes a loader with another sampler. It takes `(loader, ...)`.
    rebuilding: tuple[Any, str]


def loader_set_up_steps(package: str) -> SetUpSteps | None:
    loops = [sys.modules.get(f"{package}.loops.{kind}_loop") for kind in _LOOP_KINDS]
    module = sys.modules.get(f"{package}.trainer.connectors.data_connector")
    connector = _find(module, "_DataConnector")
    trial, prepare, update = (
        "_check_dataloader_iterable",
        "_prepare_dataloader",
        "_update_dataloader",
    )
    is_known = _has(connector, prepare, _NEEDS_SAMPLER) and _has(module, update)
    if is_known and all(_has(loop, trial) for loop in loops):
        return SetUpSteps([(loop, trial) for loop in loops], (connector, prepare), (module, update))
    return None


def would_add_sampler(connector: object, loader: object) -> bool:
    return bool(_find(connector, _NEEDS_SAMPLER)(loader))


def loops_of(trainer: Any) -> list[Any]:
    fit = trainer.fit_loop
    evaluations = [fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
    return [fit, *evaluations, trainer.predict_loop]


#: The fit loop calls this once it has its loaders, just before it makes their iterators.
BEFORE_FIT_ITERATES = "_load_combined_loader_states"


def can_follow(trainer: Any) -> bool:
    """Whether `combined_loader`, `after_transfer` and `BEFORE_FIT_ITERATES` work here."""
    loops = loops_of(trainer)
    hooks = _has(trainer.lightning_module, "_call_batch_hook", "_apply_batch_transfer_handler")
    has_loaders = all(_has(loop, "_combined_loader", "setup_data") for loop in loops)
    return hooks and has_loaders and _has(trainer.fit_loop, BEFORE_FIT_ITERATES)


def running_iterators(combined: object) -> list[Any]:
    """The list in which a CombinedLoader keeps the iterators of the epoch that it has begun."""
    return _find(combined, "_iterator.iterators", [])  # type: ignore[no-any-return]


def combined_loader(loop: object) -> Any:
    """The loop's CombinedLoader, which is None until the loop has been set up."""
    return _find(loop, "_combined_loader")


def after_transfer(module: object, batch: Any, dataloader_idx: int) -> Any:
    return _find(module, "_call_batch_hook")("on_after_batch_transfer", batch, dataloader_idx)


def loaders_in_step(trainer: object) -> Any:
    """The running loop's loaders, in the structure of its batches. None if they take turns."""
    combined = combined_loader(_find(trainer, "_active_loop"))
    return None if combining_mode(combined) in (None, "sequential") else combined.iterables


def logging_step(trainer: Any) -> int:
    """Loggers count the batches that stepped. `global_step` counts every optimizer's steps."""
    return int(_find(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def combining_mode(combined: object) -> str | None:
    return _find(combined, "_mode")  # type: ignore[no-any-return]


# Hugging Face's Trainer

#: The methods that get a batch before the Trainer's own code has moved it.
TRAINERS_MOVERS = (
    *("get_batch_samples", "training_step", "prediction_step", "evaluation_loop"),
    *("_prepare_inputs", "_prepare_input"),
)


def method_of(owner: object, name: str) -> Any:
    """The function behind a method, or None."""
    return _find(owner, f"{name}.__func__", _find(owner, name))
