"""With `enable_prefetch`, a Trainer has the batches, losses and checkpoints that it has without."""

import pickle
import random

import pytest
import torch
from language_model import Recording, Stream, collate, new_trainer, sentences
from support import assert_same, library, readers
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher, load

transformers = library("transformers")
enable_prefetch = library("mtc_loader.transformers").enable_prefetch

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("_new_accelerator")]


def outcome_of(trainer, **options):
    trainer.train(**options)
    logs = [
        {k: x for k, x in log.items() if "time" not in k and "second" not in k}
        for log in trainer.state.log_history
    ]
    return trainer.seen, logs, trainer.state.num_input_tokens_seen


def both(make, run=outcome_of):
    """Returns the trainer that had us."""
    expected = run(make("plain"))
    trainer = enable_prefetch(make("ours"), depth=3)
    assert run(trainer) == expected
    assert expected[0]
    assert readers() == []
    return trainer


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("persistent", [False, True])
def test_training_evaluating_and_predicting(device, tmp_path, workers, persistent):
    def run(trainer):
        trained, predicted = outcome_of(trainer), trainer.predict(sentences(5))
        return *trained, predicted.predictions.tolist(), predicted.label_ids.tolist()

    options = {"dataloader_num_workers": workers, "eval_strategy": "steps", "eval_steps": 2}
    options["dataloader_persistent_workers"] = persistent and workers > 0
    trainer = both(lambda name: new_trainer(device, tmp_path / name, **options), run)
    for loader in (
        trainer.callback_handler.train_dataloader,
        trainer.callback_handler.eval_dataloader,
    ):
        stats = loader.stats()
        assert stats.worker_batches == stats.batches * workers
        assert stats.packed_tensors == 3 * stats.batches > 0
        assert ("read on demand" in str(stats)) == (workers == 0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("streams", [False, True])
def test_a_checkpoint_in_the_middle_of_an_epoch(device, tmp_path, workers, streams):
    def make(name):
        options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 6}
        options |= {"dataloader_num_workers": workers, "dataset": Stream() if streams else None}
        return new_trainer(device, tmp_path / name, **options)

    both(make)
    plain, ours = (tmp_path / name / "checkpoint-4" for name in ("plain", "ours"))
    for file in ("model.safetensors", "rng_state.pth"):
        assert_same(*(load(folder / file, "cpu", weights_only=False) for folder in (ours, plain)))
    trainer = both(make, lambda trainer: outcome_of(trainer, resume_from_checkpoint=str(ours)))
    assert all(device == place for *_, place in trainer.seen)


def test_a_seq2seq_trainer_generates_the_same(device, tmp_path):
    def make(name):
        transformers.set_seed(0)
        sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
        options = {"predict_with_generate": True, "generation_max_length": 4, "report_to": "none"}
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path / name, use_cpu=device.type == "cpu", num_train_epochs=1, **options
        )
        model = transformers.T5ForConditionalGeneration(config)
        metrics = {"compute_metrics": lambda _: {}}
        return transformers.Seq2SeqTrainer(model, arguments, collate, sentences(9), **metrics)

    def run(trainer):
        return trainer.train().training_loss, trainer.predict(sentences(3)).predictions.tolist()

    assert both(make, run).callback_handler.eval_dataloader.stats().batches == 1


class OwnLoaders(Recording):
    def get_train_dataloader(self):
        inner = self.get_eval_dataloader(self.train_dataset)
        assert isinstance(inner, DataLoader)
        return self.accelerator.prepare(DataLoader(inner.dataset, 3, True, collate_fn=collate))


class Unprepared(Recording):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 3, True, collate_fn=collate)


@pytest.mark.parametrize("cls", [OwnLoaders, Unprepared])
def test_a_subclass_that_makes_its_own_loader(device, tmp_path, cls):
    trainer = both(lambda name: new_trainer(device, tmp_path / name, cls))
    assert trainer.callback_handler.train_dataloader.stats().batches == len(trainer.seen)


def test_it_stands_aside_where_the_users_code_gets_batches_on_the_cpu(device, tmp_path):
    class OnTheCpu(Unprepared):
        def training_step(self, model, inputs, *args):
            assert inputs["labels"].is_cpu
            return super().training_step(model, inputs, *args)

    trainer = enable_prefetch(new_trainer(device, tmp_path, OnTheCpu))
    with pytest.warns(UserWarning, match="training_step is overridden") as caught:
        _ = trainer.train(), trainer.get_train_dataloader()
    assert sum("stands aside" in str(warning.message) for warning in caught) == 1
    with pytest.raises(RuntimeError, match="cannot apply"):
        enable_prefetch(trainer, transform=dict).train()


def test_a_sampler_that_draws_as_it_goes_is_not_read_ahead(device, tmp_path):
    class Drawing:
        def __iter__(self):
            return (random.randrange(9) for _ in range(len(self)))

        def __len__(self):
            return 24

    class Sampling(Recording):
        def _get_train_sampler(self, _dataset=None):
            return Drawing()

        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * random.random()

    both(lambda name: new_trainer(device, tmp_path / name, Sampling, dataloader_num_workers=1))


def test_a_second_call_replaces_the_options_and_the_loader_methods_pickle(device, tmp_path):
    trainer = enable_prefetch(enable_prefetch(new_trainer(device, tmp_path), transform=len))
    for each in (trainer, pickle.loads(pickle.dumps(trainer))):
        loader = each.get_eval_dataloader()
        assert isinstance(loader, Prefetcher)
        assert next(iter(loader))["labels"].device == device


def test_bad_arguments_are_refused_at_the_call(tmp_path):
    with pytest.raises(TypeError, match="got object"):
        enable_prefetch(object())
    with pytest.raises(ValueError, match="several batches at once"):
        enable_prefetch(new_trainer(torch.device("cpu"), tmp_path), out={})


@pytest.mark.skipif(not hasattr(transformers.Trainer, "get_resumed_dataloader"), reason="too old")
def test_a_subclass_that_makes_its_own_loader_to_resume_with(device, tmp_path):
    class Resuming(Recording):
        def get_resumed_dataloader(self, dataloader, num_batches):
            rest = dataloader.dataset[2 * num_batches :]
            return self.accelerator.prepare(DataLoader(rest, 2, collate_fn=collate))

    def blank(batch):
        return {**batch, "input_ids": batch["input_ids"] * 0}

    new_trainer(device, tmp_path, save_strategy="steps", save_steps=1, max_steps=1).train()
    trainer = enable_prefetch(new_trainer(device, tmp_path, Resuming), transform=blank)
    trainer.train(resume_from_checkpoint=True)
    assert [sum(map(sum, ids)) for ids, *_ in trainer.seen] == [0] * 8
