"""Trains the small GPT-2 with transformers' Trainer, and prints the CPU seconds for each step."""

import tempfile
import time

import torch
import transformers
import workloads

STEPS = 100

torch.set_num_threads(1)
model, rows = workloads.gpt().model, torch.randint(4096, (4 * STEPS, 128))
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    start = time.process_time()
    trainer.train()
print((time.process_time() - start) / STEPS)
