"""A small GPT-2 learns to count under Hugging Face's Trainer, where one call is the only change."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from mtc_loader.transformers import enable_prefetch


def main() -> None:
    rows = (torch.arange(16) + torch.arange(320).view(-1, 1)) % 50
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, learning_rate=1e-2, num_train_epochs=2, dataloader_num_workers=2
        )
        trainer = Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset[:16])
        enable_prefetch(trainer)
        trainer.train()
        print(f"learnt to count: {trainer.evaluate()['eval_loss'] < 1}")


if __name__ == "__main__":
    main()
