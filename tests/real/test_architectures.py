"""Small random transformers train and generate in silence, and as they do unchecked."""

import pytest
import torch
import transformers as tf
from support import assert_silent_and_unchanged, events

tf.logging.set_verbosity_error()

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
TEXT = SMALL | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
TWO_STACKS = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
TWO_STACKS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
TOKENS = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4} | TOKENS
IMAGE = SMALL | {"image_size": 16, "patch_size": 4}
BACKBONE = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def padded(left=False):
    ids = torch.randint(3, 64, (2, 8))
    ids[1, :3] = 0
    ids = ids if left else ids.flip(1)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def left_padded():
    return padded(left=True)


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def speech():
    return {"input_features": torch.randn(2, 8, 20), "labels": padded()["labels"]}


def waveforms():
    mask = (torch.arange(400) < torch.tensor([[400], [300]])).long()
    return {
        "input_values": torch.randn(2, 400),
        "attention_mask": mask,
        "labels": padded()["labels"],
    }


def boxes():
    mask = torch.ones(2, 32, 32, dtype=torch.long)
    mask[1, 16:] = 0
    target = {"class_labels": torch.tensor([0, 1]), "boxes": torch.rand(2, 4) * 0.4 + 0.3}
    return {
        "pixel_values": torch.randn(2, 3, 32, 32),
        "pixel_mask": mask,
        "labels": [target, target],
    }


def captions():
    text = padded()
    del text["labels"]
    return text | {"pixel_values": torch.randn(2, 3, 16, 16), "return_loss": True}


ARCHITECTURES = {
    "T5ForConditionalGeneration": (T5, padded),
    "MT5ForConditionalGeneration": (T5, padded),
    "SwitchTransformersForConditionalGeneration": (
        T5
        | {
            "num_decoder_layers": 2,
            "num_experts": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
        padded,
    ),
    "BartForConditionalGeneration": (TWO_STACKS | TOKENS, padded),
    "BertForMaskedLM": (TEXT, padded),
    "RobertaForMaskedLM": (TEXT, padded),
    "DebertaV2ForMaskedLM": (
        TEXT | {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]},
        padded,
    ),
    "ModernBertForMaskedLM": (TEXT | {"cls_token_id": 1, "sep_token_id": 2}, padded),
    "LongformerForMaskedLM": (TEXT | {"attention_window": 4}, padded),
    "MPNetForMaskedLM": (TEXT, padded),
    "GPT2LMHeadModel": ({"n_embd": 32, "n_layer": 2, "n_head": 4} | TOKENS, left_padded),
    "LlamaForCausalLM": (DECODER, left_padded),
    "MistralForCausalLM": (DECODER | {"sliding_window": 4}, left_padded),
    "MixtralForCausalLM": (
        DECODER | {"num_local_experts": 4, "output_router_logits": True},
        left_padded,
    ),
    "Qwen3ForCausalLM": (DECODER | {"head_dim": 8}, left_padded),
    "Gemma2ForCausalLM": (DECODER | {"head_dim": 8}, left_padded),
    "GPTNeoXForCausalLM": (TEXT, left_padded),
    "BloomForCausalLM": ({"hidden_size": 32, "n_layer": 2, "n_head": 4} | TOKENS, left_padded),
    "MambaForCausalLM": (
        {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4} | TOKENS,
        left_padded,
    ),
    "Mamba2ForCausalLM": (
        {
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "state_size": 4,
            "num_heads": 8,
            "head_dim": 8,
            "n_groups": 1,
            "chunk_size": 4,
        }
        | TOKENS,
        left_padded,
    ),
    "ViTForImageClassification": (IMAGE, images),
    "SwinForImageClassification": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2],
            "num_heads": [2],
            "window_size": 4,
        },
        images,
    ),
    "ConvNextForImageClassification": (
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        images,
    ),
    "CLIPModel": ({"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 8}, captions),
    "WhisperForConditionalGeneration": (
        TWO_STACKS
        | TOKENS
        | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": [5]},
        speech,
    ),
    "Wav2Vec2ForCTC": (
        TEXT
        | {
            "conv_dim": [8, 8],
            "conv_stride": [4, 2],
            "conv_kernel": [8, 4],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_prob": 0.0,
            "layerdrop": 0.0,
        },
        waveforms,
    ),
    "DetrForObjectDetection": (
        TWO_STACKS
        | {
            "num_queries": 4,
            "backbone_config": tf.ResNetConfig(**BACKBONE, out_features=["stage2"]),
        },
        boxes,
    ),
}


def train_and_generate(name, dtype):
    settings, make_batch = ARCHITECTURES[name]
    cls = getattr(tf, name)
    model, batch = cls(cls.config_class(**settings)).train(), make_batch()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16)
    results = []
    for _ in range(2):
        optimizer.zero_grad()
        with autocast:
            results.append(model(**batch).loss)
        results[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    if model.eval().can_generate():
        del batch["labels"]
        model.config.output_router_logits = False
        with autocast:
            results.append(
                model.generate(**batch, max_new_tokens=3, do_sample=True, top_k=5, top_p=0.9)
            )
            results.append(model.generate(**batch, max_new_tokens=3, min_new_tokens=2, num_beams=2))
    return results, list(model.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_trains_and_generates_silently(name, dtype):
    assert_silent_and_unchanged(lambda: train_and_generate(name, dtype))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "T5ForConditionalGeneration",
        "LlamaForCausalLM",
        "DebertaV2ForMaskedLM",
        "SwinForImageClassification",
    ],
)
def test_is_silent_when_deferred(name):
    assert_silent_and_unchanged(lambda: train_and_generate(name, torch.float32), deferred=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", ["float16 autocast", "bfloat16 autocast", "bfloat16 inference"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_healthy_half_precision_is_silent_under_precision(name, use):
    settings, make_batch = ARCHITECTURES[name]
    cls, dtype = getattr(tf, name), getattr(torch, use.split()[0])

    def run():
        model, batch = cls(cls.config_class(**settings)), make_batch()
        if "inference" in use:
            batch = {
                k: v.to(dtype) if torch.is_tensor(v) and v.is_floating_point() else v
                for k, v in batch.items()
                if k != "labels"
            } | {k: v for k, v in batch.items() if k == "labels"}
            with torch.no_grad():
                return model.to(dtype).eval()(**batch)
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=dtype is torch.float16)
        with torch.autocast("cpu", dtype):
            loss = model.train()(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)

    try:
        run()
    except (RuntimeError, TypeError) as error:
        pytest.skip(f"it fails unchecked: {error}")
    with events(precision="call") as found:
        run()
    assert not found, "\n".join(map(str, found[:3]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["from_pretrained", "meta"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_that_is_loaded_or_materialised_is_silent(name, how, tmp_path):
    settings, make_batch = ARCHITECTURES[name]
    cls = getattr(tf, name)
    source = cls(cls.config_class(**settings))
    with events() as found:
        if how == "meta":
            with torch.device("meta"):
                model = cls(source.config)
            model.to_empty(device="cpu").load_state_dict(source.state_dict())
            for key, buffer in model.named_buffers():
                buffer.copy_(source.get_buffer(key))
        else:
            source.save_pretrained(tmp_path)
            model = cls.from_pretrained(tmp_path)
        model(**make_batch())
    assert not found, "\n".join(map(str, found[:3]))
