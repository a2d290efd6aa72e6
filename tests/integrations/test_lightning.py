"""With the callback, a Trainer sees the batches and losses that it sees without."""

import collections
import contextlib
import csv
import importlib
import itertools
from pathlib import Path

import pytest
import torch
from recorder import QUIET, recorder_class, shuffled
from support import Frames, assert_same, readers, run_script

from mtc_loader import Pad, Prefetcher, load

pl = pytest.importorskip("lightning.pytorch")
PrefetchCallback = importlib.import_module("mtc_loader.lightning").PrefetchCallback
CombinedLoader = pl.utilities.CombinedLoader
Recorder = recorder_class()

pytestmark = pytest.mark.filterwarnings("ignore")


class Continuing:
    """A stream that a new epoch does not rewind."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.tensor([self.position])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def trainer_for(device, callbacks=(), package=pl, **options):
    options = QUIET | {"max_epochs": 2} | options
    return package.Trainer(accelerator=device.type, callbacks=list(callbacks), **options)


def assert_no_difference(scenario):
    """`scenario(callbacks)` returns what it saw."""
    outcomes = []
    for callbacks in ([], [PrefetchCallback(depth=3)]):
        torch.manual_seed(0)
        outcomes.append(scenario(callbacks))
    assert outcomes[0]
    assert outcomes[1] == outcomes[0]
    assert readers() == []


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_stage_is_prefetched(device, package, workers):
    class Model(recorder_class(package)):
        def note(self, batch):
            if any(isinstance(callback, PrefetchCallback) for callback in self.trainer.callbacks):
                (loader, *_) = self.trainer._active_loop._combined_loader.flattened
                assert loader.stats().batches > 0
                assert loader.stats().worker_batches == loader.stats().batches * (workers > 0)
            return super().note(batch)

    def scenario(callbacks):
        model = Model()
        trainer = trainer_for(device, callbacks, importlib.import_module(package))
        trainer.fit(model, shuffled(num_workers=workers), shuffled(8, num_workers=workers))
        for run in (trainer.validate, trainer.test, trainer.predict):
            run(model, [shuffled(4, num_workers=workers), shuffled(6, num_workers=workers)])
        assert len({stage for stage, *_ in model.seen}) == 5
        return model.seen

    assert_no_difference(scenario)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
@pytest.mark.parametrize("limit", [1.0, 4])
def test_every_combined_loader_mode(device, mode, limit):
    def scenario(callbacks):
        model = Recorder()
        loaders = {"long": shuffled(), "short": [shuffled(6)]}
        train, validation = (
            CombinedLoader(loaders, mode),
            CombinedLoader([shuffled(4), shuffled(8)], mode),
        )
        options = {"limit_train_batches": limit, "reload_dataloaders_every_n_epochs": 1}
        trainer_for(device, callbacks, max_epochs=3, **options).fit(model, train, validation)
        assert train.flattened[0] is loaders["long"]
        return model.seen

    assert_no_difference(scenario)


def test_batch_limits_eat_nothing_of_a_continuing_stream(device):
    def scenario(callbacks):
        model, stream = Recorder(), Continuing()
        limits = {"limit_train_batches": 3, "limit_val_batches": 2, "max_steps": 8}
        trainer_for(device, callbacks, max_epochs=3, **limits).fit(model, stream, Continuing())
        return model.seen, stream.position

    assert_no_difference(scenario)


def test_reloads_and_persistent_workers(device):
    class Model(Recorder):
        def train_dataloader(self):
            return shuffled(4 + 2 * self.current_epoch, num_workers=1, persistent_workers=True)

    def scenario(callbacks):
        model = Model()
        trainer_for(device, callbacks, max_epochs=5, reload_dataloaders_every_n_epochs=2).fit(model)
        return model.seen

    assert_no_difference(scenario)


def test_a_prefetcher_passed_straight_to_fit_changes_nothing(device):
    def scenario(callbacks):
        model, loader = Recorder(), shuffled()
        trainer_for(device).fit(model, Prefetcher(loader, device) if callbacks else loader)
        return model.seen

    assert_no_difference(scenario)


@pytest.mark.parametrize("in_trainer", [True, False])
def test_a_prefetcher_that_is_older_than_the_import_of_lightning(in_trainer):
    script = f"""
        from recorder import QUIET, recorder_class
        plain = [DataLoader(range(8), 2, shuffle=True) for _ in range(2)]
        ours = [Prefetcher(loader, "cpu") for loader in plain]
        import lightning
        def seen(loaders):
            torch.manual_seed(0)
            if not {in_trainer}:
                return [[x.tolist() for x in pair] for pair in zip(*loaders)]
            model = recorder_class()()
            lightning.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(model, loaders[0])
            return model.seen
        assert seen(ours) == seen(plain)
    """
    run_script(script)


@pytest.mark.parametrize("before", [False, True])
def test_transfer_hooks_run_once_in_order_on_the_expected_device(device, before):
    class After(Recorder):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.seen.append(["after", batch.device])
            return batch + 1

    class Both(After):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.seen.append(["before", batch.device])
            return batch * 2

    def scenario(callbacks):
        model = Both() if before else After()
        trainer_for(device, callbacks, precision="64-true").fit(model, shuffled(num_workers=1))
        return model.seen

    assert_no_difference(scenario)


def test_a_moved_batch_is_not_walked_again_but_the_users_own_is(device):
    moves = []

    class Probe:
        def to(self, device):
            moves.append(self)
            return self

    class Model(Recorder):
        def training_step(self, batch):
            own = self.trainer.precision_plugin.convert_input([torch.ones(1), Probe()])
            return self.note([batch[0], self.trainer.strategy.batch_to_device(own)[0]])

    loader = torch.utils.data.DataLoader([(torch.ones(1), Probe())] * 3, None)
    trainer_for(device, [PrefetchCallback()], max_epochs=1).fit(Model(), loader)
    assert len(moves) == 3 + 3


def test_it_stands_aside_for_an_overridden_transfer_and_warns_once(device):
    class Model(Recorder):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            assert batch.is_cpu
            return batch.to(device)

    trainer = trainer_for(device, [PrefetchCallback()])
    with pytest.warns(UserWarning, match="transfer_batch_to_device is overridden") as caught:
        _ = [run(Model(), shuffled()) for run in (trainer.fit, trainer.test)]
    assert sum("stands aside" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("fail", [False, True])
def test_everything_is_restored(device, fail):
    class Model(Recorder):
        def training_step(self, batch):
            return self.note(batch) + 1 / (not fail)

    trainer, loader = trainer_for(device, [PrefetchCallback()]), shuffled(num_workers=1)
    with pytest.raises(ZeroDivisionError) if fail else contextlib.nullcontext():
        trainer.fit(Model(), loader)
    patched = {"process_dataloader", "batch_to_device", "convert_input"}
    assert not patched & {*vars(trainer.strategy), *vars(trainer.precision_plugin)}
    assert trainer.train_dataloader is loader
    assert loader.collate_fn is torch.utils.data.default_collate
    assert readers() == []


def test_the_wait_is_logged(device, tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path)
    trainer = trainer_for(device, [PrefetchCallback()], logger=logger, log_every_n_steps=5)
    trainer.fit(Recorder(), shuffled())
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["4", "9", "11"]
    assert all(float(row["prefetch/wait_ms"]) > 0 for row in rows)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [1, 3, 6])
def test_a_checkpoint_resumes_exactly_with_and_without_us(device, tmp_path, workers, steps):
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    outcomes = []
    for index, (saves, loads) in enumerate(itertools.product([0, 1], repeat=2)):
        torch.manual_seed(0)
        folder = tmp_path / str(index)
        saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        callbacks = [saver, PrefetchCallback(background=workers > 0)][: 1 + saves]
        trainer = trainer_for(device, callbacks, max_epochs=1, enable_checkpointing=True)
        trainer.fit(Recorder(), shuffled(cls=cls, num_workers=workers))
        model, path = Recorder(), folder / f"step={steps}.ckpt"
        trainer = trainer_for(device, [PrefetchCallback()][:loads], max_epochs=3)
        trainer.fit(model, shuffled(cls=cls, num_workers=workers), ckpt_path=path)
        outcomes.append(model.seen)
    assert outcomes[0]
    assert outcomes == [outcomes[0]] * 4
    assert_same(load(path, device), torch.load(path, device))


@pytest.mark.parametrize("background", [None, True])
def test_a_checkpoint_after_an_error_is_not_ahead(device, tmp_path, background):
    class Model(Recorder):
        def training_step(self, batch):
            return self.note(batch) + 1 / (self.global_step != 3)

    def scenario(callbacks):
        callbacks = [PrefetchCallback(background=background) for _ in callbacks]
        saver = pl.callbacks.OnExceptionCheckpoint(tmp_path / str(len(callbacks)))
        options = {"enable_checkpointing": True, "default_root_dir": tmp_path}
        with pytest.raises(ZeroDivisionError):
            trainer_for(device, [saver, *callbacks], **options).fit(Model(), Continuing())
        return torch.load(saver.ckpt_path)["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    assert_no_difference(scenario)


@pytest.mark.parametrize("arguments", [{"depth": 0}, {"max_packed_chunk_bytes": 0}])
def test_a_bad_option_fails_at_the_call(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        PrefetchCallback(**arguments)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("sized", [False, True])
def test_batches_are_shaped_once_and_out_holds_the_one_in_use(device, hooked, sized):
    out = torch.zeros(2, 2, device=device)

    class Model(Recorder):
        def note(self, batch):
            assert batch is out
            return super().note(batch)

    class Hooked(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert (batch.values.dtype, batch.values.is_cpu) == (torch.float64, True)
            return batch

    batches = [Pad([torch.ones(1).double() * k, torch.ones(2).double()]) for k in range(5)]
    rules = {torch.float64: torch.float32, torch.float32: torch.int8}
    callback = PrefetchCallback(dtype=rules, transform=lambda x: x.values / 2, out=out)
    model = Hooked() if hooked else Model()
    loader = torch.utils.data.DataLoader(batches, None) if sized else (batch for batch in batches)
    trainer_for(device, [callback], max_epochs=1).fit(model, loader)
    assert [leaves for _, leaves, _ in model.seen] == [[[[k / 2, 0], [0.5, 0.5]]] for k in range(5)]


def test_where_it_would_stand_aside_a_transform_is_an_error(device):
    class Model(Recorder):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch.to(device)

    with pytest.raises(RuntimeError, match=r"cannot apply .* transfer_batch_to_device"):
        trainer_for(device, [PrefetchCallback(transform=abs)]).fit(Model(), shuffled())


@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle"])
def test_a_hook_does_not_change_that_each_loaders_batch_is_shaped_alone(device, mode):
    class Hooked(Recorder):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    seen = []
    for model in (Recorder(), Hooked()):
        loaders = CombinedLoader({"long": shuffled(6), "short": [shuffled(2)]}, mode)
        callback = PrefetchCallback(dtype={"long": torch.bool}, transform=lambda x: x * 2)
        trainer_for(device, [callback], max_epochs=1).fit(model, loaders, [shuffled(2)] * 2)
        seen.append(model.seen)
    assert seen[0] == seen[1]


def test_a_hook_that_merges_the_loaders_batches_before_a_transform_is_an_error(device):
    class Model(Recorder):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.cat(batch)

    with pytest.raises(ValueError, match="must keep the structure"):
        trainer_for(device, [PrefetchCallback(transform=abs)]).fit(Model(), [shuffled()] * 2)


def test_the_wait_is_logged_on_the_step_axis_of_the_other_metrics(tmp_path):
    class TwoOptimizers(Recorder):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.step()
            self.log("loss", self.note(batch))

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.01) for _ in range(2)]

    logger, steps = pl.loggers.CSVLogger(tmp_path), {"loss": [], "prefetch/wait_ms": []}
    logger.log_metrics = lambda metrics, step: [
        steps[x].append(step) for x in metrics.keys() & steps
    ]
    options = {"logger": logger, "log_every_n_steps": 4, "max_epochs": 1}
    trainer_for(torch.device("cpu"), [PrefetchCallback()], **options).fit(
        TwoOptimizers(), shuffled(20)
    )
    assert steps == {"loss": [3, 7], "prefetch/wait_ms": [3, 7, 9]}


def test_the_trainer_shows_the_users_loaders(device):
    loaders = {"train": {"a": shuffled()}, "val": [shuffled(4)], "test": shuffled(2)}

    class Model(Recorder):
        def note(self, batch):
            trainer = self.trainer
            assert trainer._active_loop._combined_loader.flattened[0].stats().batches > 0
            if trainer.testing:
                assert trainer.test_dataloaders is loaders["test"]
            else:
                assert trainer.sanity_checking or trainer.train_dataloader == loaders["train"]
                assert trainer.val_dataloaders == loaders["val"]
            return super().note(batch)

    trainer = trainer_for(device, [PrefetchCallback()], reload_dataloaders_every_n_epochs=1)
    trainer.fit(Model(), loaders["train"], loaders["val"])
    trainer.test(Model(), loaders["test"])


@pytest.mark.parametrize("sized", [False, True])
def test_a_loader_that_was_set_up_before_the_callback_is_prefetched_too(device, sized):
    class Early(pl.Callback):
        def setup(self, trainer, module, stage):
            assert trainer.estimated_stepping_batches > 0

        def on_train_epoch_end(self, trainer, module):
            (loader,) = trainer.fit_loop._combined_loader.flattened
            counts.append(isinstance(loader, Prefetcher) and loader.stats().batches)

    def scenario(callbacks):
        model, source = Recorder(), shuffled(num_workers=1) if sized else Continuing()
        options = {"max_steps": 12, "limit_train_batches": 6}
        trainer_for(device, [Early(), *callbacks], **options).fit(model, source)
        return model.seen

    counts = []
    assert_no_difference(scenario)
    assert counts == [False, False, 6, 12]


class Box:
    device = None

    def to(self, device):
        self.device = device


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_all_that_lightning_moves_is_moved(device, hooked, workers):
    class Model(Recorder):
        def training_step(self, batch):
            inner = batch[0]["frames"]
            assert (type(inner), inner[1].maps[0]["box"].device) == (Frames, device)
            return self.note(inner[0])

    class Hooked(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    def collate(rows):
        inner = Frames([torch.tensor(rows), collections.ChainMap({"box": Box()})])
        return Frames([collections.ChainMap({"frames": inner})])

    def scenario(callbacks):
        model = Hooked() if hooked else Model()
        loader = torch.utils.data.DataLoader(range(4), collate_fn=collate, num_workers=workers)
        trainer_for(device, callbacks).fit(model, loader)
        return model.seen

    assert_no_difference(scenario)


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_source_that_follows_the_training_gives_the_same_batches(device, as_loader):
    class Following(torch.utils.data.IterableDataset):
        def __init__(self, model):
            self.model = model

        def __iter__(self):
            return (torch.rand(2) + self.model.global_step for _ in range(6))

    class Model(Recorder):
        def note(self, batch):
            return super().note(batch + torch.rand(()))

    def scenario(callbacks):
        source = Following(model := Model())
        trainer_for(device, callbacks).fit(
            model, torch.utils.data.DataLoader(source) if as_loader else source
        )
        return model.seen

    assert_no_difference(scenario)


@pytest.mark.parametrize("straight", [False, True])
def test_a_prediction_writer_gets_its_indices(device, straight):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, _trainer, module, _prediction, indices, *_):
            module.seen.append(indices)

    def scenario(callbacks):
        model, loader = Recorder(), shuffled(num_workers=1)
        if callbacks and straight:
            loader, callbacks = Prefetcher(loader, device), []
        trainer_for(device, [Writer(), *callbacks]).predict(model, loader)
        assert all(model.seen)
        return model.seen

    assert_no_difference(scenario)


def test_a_prefetcher_passed_straight_can_overfit(device):
    def scenario(callbacks):
        model, halves = Recorder(), shuffled(collate_fn=lambda rows: torch.stack(rows) / 2)
        ours = Prefetcher(shuffled(), device, transform=lambda batch: batch / 2)
        trainer_for(device, overfit_batches=2).fit(model, ours if callbacks else halves)
        return model.seen

    assert_no_difference(scenario)


@pytest.mark.parametrize("change", ["version", "signature"])
def test_it_stands_aside_on_a_lightning_that_it_does_not_know(device, monkeypatch, change):
    def batch_to_device(self, batch, device=None, dataloader_idx=0, more=None):
        return batch.to(self.root_device)

    if change == "version":
        monkeypatch.setattr(pl, "__version__", "3.0.0")
    else:
        monkeypatch.setattr(pl.strategies.Strategy, "batch_to_device", batch_to_device)
    with pytest.warns(UserWarning, match="stands aside.*this version"):
        trainer_for(device, [PrefetchCallback()]).fit(Recorder(), shuffled())


class Drawing(Recorder):
    """Its step draws from the global generator."""

    def note(self, batch):
        loss = super().note(batch)
        self.seen.append(torch.rand(()).item())
        return loss


@pytest.mark.parametrize("replacement", [False, True])
def test_a_sampler_that_shares_its_generator_with_the_step(device, replacement):
    def scenario(callbacks):
        rows, model = torch.arange(40), Drawing()
        sampler = torch.utils.data.RandomSampler(rows, replacement, generator=torch.manual_seed(1))
        loader = torch.utils.data.DataLoader(rows, 4, sampler=sampler, num_workers=1)
        trainer_for(device, callbacks, max_epochs=1).fit(model, loader)
        return model.seen

    assert_no_difference(scenario)


def test_loaders_that_share_a_generator(device):
    def scenario(callbacks):
        options = {"generator": torch.Generator().manual_seed(0), "num_workers": 1}
        loaders = [torch.utils.data.DataLoader(range(n), 2, True, **options) for n in (24, 14)]
        trainer_for(device, callbacks, max_epochs=1).fit(model := Drawing(), loaders)
        return model.seen

    assert_no_difference(scenario)


def test_keeping_a_source_on_the_callers_thread_does_not_have_it_read_ahead(device):
    def scenario(callbacks):
        callbacks = [PrefetchCallback(background=False) for _ in callbacks]
        trainer_for(device, callbacks).fit(model := Drawing(), (torch.rand(2) for _ in range(4)))
        return model.seen

    assert_no_difference(scenario)


def test_a_reload_does_not_have_persistent_workers_draw_for_a_pass_that_it_drops(device):
    class Noise(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.rand(2) for _ in range(12))

    def scenario(callbacks):
        loader = torch.utils.data.DataLoader(Noise(), num_workers=1, persistent_workers=True)
        trainer = trainer_for(device, callbacks, reload_dataloaders_every_n_epochs=1)
        trainer.fit(model := Recorder(), loader)
        return model.seen

    assert_no_difference(scenario)


def test_a_hook_that_saves_the_loaders_state_gets_the_plain_one(device):
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    class Model(Drawing):
        def on_train_batch_end(self, *_):
            self.seen.append(
                self.trainer.train_dataloader.state_dict()["_snapshot"]["_snapshot_step"]
            )

    def scenario(callbacks):
        trainer_for(device, callbacks, max_epochs=1).fit(
            model := Model(), cls(range(6), num_workers=1)
        )
        return model.seen

    assert_no_difference(scenario)


def test_a_checkpoint_has_what_a_hook_changed_in_the_source(device, tmp_path):
    class Model(Recorder):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.position += 100
            self.trainer.save_checkpoint(tmp_path / "saved")

    def scenario(callbacks):
        trainer_for(device, callbacks, limit_train_batches=2).fit(Model(), Continuing())
        return torch.load(tmp_path / "saved")["loops"]["fit_loop"]["state_dict"]

    assert_no_difference(scenario)


@pytest.mark.parametrize("background", [None, True])
def test_a_checkpoint_that_is_saved_after_the_run(device, tmp_path, background):
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def scenario(callbacks):
        trainer = trainer_for(
            device, [PrefetchCallback(background=background) for _ in callbacks], max_steps=2
        )
        trainer.fit(Recorder(), cls(range(6)))
        trainer.save_checkpoint(tmp_path / "saved")
        return torch.load(tmp_path / "saved")["loops"]["fit_loop"]["state_dict"]

    assert_no_difference(scenario)


def test_another_trainer_can_use_the_callback_in_the_middle_of_an_epoch(device):
    def scenario(callbacks):
        class Model(Recorder):
            def on_train_batch_end(self, _output, _batch, index):
                if index == 1:
                    trainer_for(device, callbacks).test(Recorder(), shuffled(4), verbose=False)

        trainer_for(device, callbacks).fit(model := Model(), shuffled())
        return model.seen

    assert_no_difference(scenario)
