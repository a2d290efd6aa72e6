"""A Hugging Face Trainer that writes down what it is given. Its collator and model both draw."""

import torch
from support import library
from torch.utils.data import IterableDataset

transformers = library("transformers")


def sentences(count):
    return [{"input_ids": torch.arange(6) + index} for index in range(count)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(sentences(23))


def collate(samples):
    ids = torch.stack([sample["input_ids"] for sample in samples])
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)
    labels[:, 1] = ids[:, 1]
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    return transformers.BatchEncoding(batch)


class Recording(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        labels = inputs["labels"]
        self.seen.append((inputs["input_ids"].tolist(), labels.tolist(), labels.device))
        return super().compute_loss(model, inputs, *args, **kwargs)


def new_trainer(device, folder, cls=Recording, dataset=None, **options):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    defaults = {
        "use_cpu": device.type == "cpu",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "include_num_input_tokens_seen": "non_padding",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(folder, **defaults | options)
    model = transformers.GPT2LMHeadModel(config)
    trainer = cls(model, arguments, collate, dataset or sentences(9), sentences(5))
    trainer.seen = []
    return trainer
