import math

import pytest
import torch
import transformers as tf
from support import assert_silent_and_unchanged, events, first_event

from torchseterr import NumericalError, errstate, record

pytestmark = pytest.mark.download

TEXTS = [
    "translate English to German: The house is wonderful.",
    "summarize: The tower is 324 metres tall, about the same height as an 81-storey building, "
    "and the tallest structure in Paris.",
]
LABELS = ["Das Haus ist wunderbar.", "The tower is tall."]


def t5(name):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(TEXTS, text_target=LABELS, padding=True, return_tensors="pt")
    return tf.AutoModelForSeq2SeqLM.from_pretrained(name), batch


@pytest.fixture(scope="module")
def flan_loss_in_half():
    model, batch = t5("google/flan-t5-small")

    def loss():
        with torch.autocast("cpu", torch.float16):
            return model(**batch).loss

    return loss


@pytest.mark.parametrize(
    "settings", [{"over": "raise"}, {"all": "raise"}, {"all": "raise", "deferred": True}], ids=str
)
def test_flan_t5_overflow_is_named(flan_loss_in_half, settings):
    assert math.isnan(flan_loss_in_half().item())
    event = first_event(flan_loss_in_half, **settings)
    assert (event.category, event.module) == ("over", "encoder.block.6.layer.1.DenseReluDense.wo")
    assert event.filename.endswith("modeling_t5.py")
    assert event.caller[0] == __file__


def test_flan_t5_gives_one_event(flan_loss_in_half):
    with events() as found:
        flan_loss_in_half().backward()
    assert {event.category for event in found} == {"over"}
    assert len({event.module for event in found}) == len(found)


def test_nan_alone_catches_the_nan_that_follows(flan_loss_in_half):
    event = first_event(flan_loss_in_half, nan="raise")
    assert event.category == "invalid"
    assert event.module.startswith("encoder.block.7.layer.0")


def test_an_overflow_that_a_clamp_hides_is_reported():
    model, batch = t5("google/flan-t5-small")
    right = model(**batch).loss.item()
    wrong = model.half()(**batch).loss.item()
    assert 0.05 < abs(wrong - right) < 0.5
    event = first_event(lambda: model(**batch))
    assert event.category == "over"
    assert event.module.startswith("encoder.block.2.layer.1")


def test_ranges_show_the_layers_that_float16_cannot_hold(tmp_path):
    model, batch = t5("google/flan-t5-small")
    with record(ranges=True) as recording:
        model(**batch)
    recording.save(tmp_path / "report.html")
    rows = (tmp_path / "report.html").read_text().split('<tr class="')
    beyond = [row for row in rows if row.startswith("over")]
    assert any("encoder.block.6.layer.1.DenseReluDense.wo<" in row for row in beyond)
    assert not any("encoder.block.0." in row for row in beyond)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_t5_small_trains_and_generates_silently(dtype):
    def program():
        model, batch = t5("google-t5/t5-small")
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        del batch["labels"]
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
            return loss, model.eval().generate(**batch, max_new_tokens=4), model.shared.weight

    assert_silent_and_unchanged(program)


def gpt2():
    tokenizer = tf.AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(
        ["Hello there", "The tower in Paris is very tall"], padding=True, return_tensors="pt"
    )
    return tf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), batch


def test_distilgpt2_trains_and_samples_silently():
    def program():
        model, batch = gpt2()
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
        loss = model(
            **batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        ).loss
        loss.backward()
        optimizer.step()
        sampled = model.eval().generate(
            **batch, do_sample=True, top_k=20, top_p=0.9, max_new_tokens=5
        )
        return loss, sampled, list(model.parameters())

    assert_silent_and_unchanged(program)


def test_a_loss_over_no_labels_is_reported_as_the_model_returns():
    model, batch = gpt2()
    with errstate(all="raise"), pytest.raises(NumericalError, match="every target is ignore_index"):
        model(**batch, labels=torch.full_like(batch.input_ids, -100))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilgpt2"])
def test_healthy_half_precision_is_silent_under_precision(name):
    with errstate(precision="raise"):
        model, batch = gpt2() if name == "distilgpt2" else t5(name)
        batch.setdefault("labels", batch.input_ids)
        for dtype in (torch.float16, torch.bfloat16):
            with torch.autocast("cpu", dtype):
                loss = model(**batch).loss
            scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=dtype is torch.float16)
            scaler.scale(loss).backward()
        with torch.no_grad():
            assert model.bfloat16()(**batch).loss.isfinite()
