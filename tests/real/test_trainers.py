"""transformers' Trainer and Lightning, under the variable alone."""

import pytest
from support import python, write_script

PLANTED = """
    import torch

    class Root(torch.nn.Module):
        def forward(self, x):
            return (x.abs() * self.factor + self.factor).sqrt()

    for Root.factor in (1.0, 0.0):
        train()
        print("finished", Root.factor)
"""
TRAINER = """
    def train():
        import transformers as tf
        model = tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32))
        model.transformer.h[0].mlp.act = Root()
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (8, 6))]
        arguments = tf.TrainingArguments(
            ".", max_steps=3, use_cpu=True, report_to=[], gradient_accumulation_steps=2,
            per_device_train_batch_size=2, eval_strategy="steps", eval_steps=2, logging_steps=1,
        )
        tf.Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()
"""
LIGHTNING = """
    def train():
        import lightning

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), Root())

            def training_step(self, batch):
                return self.net(batch).mean()

            def validation_step(self, batch):
                self.log("loss", self.net(batch).mean())

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        data = torch.utils.data.DataLoader(torch.rand(4, 2), 2)
        callbacks = [lightning.pytorch.callbacks.EarlyStopping("loss"), lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")]
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", gradient_clip_val=1.0, callbacks=callbacks)
        trainer.fit(Task(), data, data)
"""


@pytest.mark.parametrize(
    ("train", "module"),
    [(TRAINER, "transformer.h.0.mlp.act"), (LIGHTNING, "net.1")],
    ids=["transformers", "lightning"],
)
def test_silent_when_healthy_and_a_planted_fault_is_named(tmp_path, train, module):
    result = python(write_script(tmp_path, train + PLANTED), cwd=tmp_path, TORCHSETERR="raise")
    assert "finished 1.0" in result.stdout, result.stderr
    assert "finished 0.0" not in result.stdout
    assert "divide by zero encountered in torch.Tensor.sqrt (backward" in result.stderr
    assert f"module  {module} (Root)" in result.stderr
