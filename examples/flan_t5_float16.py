"""flan-t5-small has a NaN loss under float16 autocast. Needs transformers, and downloads it."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import torchseterr

NAME = "google/flan-t5-small"
TEXTS = [
    "translate English to German: The house is wonderful.",
    "summarize: The tower is 324 metres tall, about the same height as an 81-storey building, "
    "and the tallest structure in Paris.",
]
LABELS = ["Das Haus ist wunderbar.", "The tower is tall."]

model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
batch = tokenizer(TEXTS, text_target=LABELS, padding=True, return_tensors="pt")

with torch.autocast("cpu", torch.float16):
    print("unchecked, the loss is", model(**batch).loss.item())
    try:
        with torchseterr.errstate(over="raise"):
            loss = model(**batch).loss
    except torchseterr.NumericalError as error:
        print(error)

with torchseterr.record(ranges=True) as recording:
    model(**batch)  # in float32, to see how far each layer is from float16's limit
recording.save("flan-t5.html")
