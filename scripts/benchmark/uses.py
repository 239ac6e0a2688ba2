"""The recipes of docs/recipes.md on models of a real size. Each gives a model, and what a user does with it."""

import functools
import random
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import models

Use = tuple[nn.Module, Callable[[Any], Any]]
_STEPS = 8


def encode(count: int) -> Use:
    from sentence_transformers import SentenceTransformer

    def embed(model: Any) -> Any:
        return [model.encode(sentences[at : at + count], convert_to_tensor=True) for at in range(0, 96, count)]

    sentences = _sentences(96)
    return SentenceTransformer(models.MINILM, device="cpu"), embed


def pipeline() -> Use:
    import transformers

    def classify(model: Any) -> Any:
        classifier = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
        return [each["score"] for each in classifier(_sentences(12))]

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return models.pretrained("AutoModelForSequenceClassification", name), classify


def encoder_decoder() -> Use:
    return models.pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small"), _generating()


def static_cache() -> Use:
    return _distilgpt2(), _generating(cache_implementation="static")


def lora() -> Use:
    import peft

    adapter = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(_distilgpt2(), adapter).eval(), _generating()


def timm_model() -> Use:
    import timm

    image = torch.randn(1, 3, 224, 224)
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.no_grad()(lambda model: model(image))


def unet() -> Use:
    """It has random weights."""
    import diffusers

    @torch.no_grad()
    def denoise(model: Any) -> Any:
        scheduler, image = diffusers.DDIMScheduler(), noise
        scheduler.set_timesteps(_STEPS)
        for timestep in scheduler.timesteps:
            image = scheduler.step(model(image, timestep).sample, timestep, image).prev_sample
        return image

    noise = torch.randn(1, 3, 32, 32)
    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    blocks = {"block_out_channels": (64, 128), "layers_per_block": 1, "down_block_types": down, "up_block_types": up}
    return diffusers.UNet2DModel(32, **blocks).eval(), denoise


def trainer(**settings: Any) -> Use:
    import transformers

    def train(model: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
            arguments = transformers.TrainingArguments(folder, max_steps=_STEPS, use_cpu=True, **quiet, **settings)
            return transformers.Trainer(model=model, args=arguments, train_dataset=rows).train().training_loss

    model, rows = _classifier_and_rows()
    return model, train


def lightning_module() -> Use:
    import lightning

    class Tuning(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.classifier = classifier

        def training_step(self, batch: Any, index: int) -> Any:
            loss = self.classifier(**batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    def fit(module: Any) -> Any:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        fitter = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        fitter.fit(module, torch.utils.data.DataLoader(rows, batch_size=8))
        return fitter.callback_metrics["loss"]

    classifier, rows = _classifier_and_rows()
    return Tuning(), fit


def _sentences(count: int) -> list[str]:
    """Of 3 to 60 words."""
    draw, words = random.Random(0), ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
    return [" ".join(draw.choices(words, k=min(3 + int(draw.expovariate(1 / 12)), 60))) for _ in range(count)]


def _distilgpt2() -> nn.Module:
    return models.pretrained("AutoModelForCausalLM", models.DECODERS["distilgpt2"])


def _generating(**settings: Any) -> Callable[[Any], Any]:
    prompt = models.tokens(1, 16) | {"do_sample": False, "pad_token_id": 0, "min_new_tokens": 16, "max_new_tokens": 16}
    return lambda model: model.generate(**prompt, **settings)


def _classifier_and_rows() -> tuple[nn.Module, Any]:
    """Enough rows of 32 tokens for all the steps, in batches of 8."""
    model, batch = models.minilm_classifier()[0], models.tokens(8 * _STEPS, 32)
    return model, [{name: each[row] for name, each in batch.items()} | {"labels": row % 2} for row in range(8 * _STEPS)]


USES: dict[str, tuple[str, Callable[[], Use]]] = {
    "`encode`, 96 sentences at once": ("minilm", functools.partial(encode, 96)),
    "`encode`, 96 sentences one at a time": ("minilm", functools.partial(encode, 1)),
    "`pipeline`, 12 sentences": ("distilbert", pipeline),
    "`generate`, 16 tokens, an encoder-decoder": ("t5-small", encoder_decoder),
    "`generate`, 16 tokens, a static cache": ("distilgpt2", static_cache),
    "`generate`, 16 tokens, PEFT's LoRA": ("distilgpt2", lora),
    "timm, one image": ("resnet18", timm_model),
    "diffusers, 8 steps at 32 x 32": ("a small UNet", unet),
    "Lightning, 8 steps of 8 x 32": ("minilm", lightning_module),
    "`Trainer`, 8 steps of 8 x 32": ("minilm", trainer),
}
"""By the name of the work: the model's name, and the recipe."""
