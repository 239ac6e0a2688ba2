"""The recipes of docs/recipes.md on tiny models, against eager: `python -m scripts.recipes`.

The tests run those that need only transformers. The others need accelerate, diffusers, peft, sentence-transformers,
timm and torchao, and one fetches MiniLM from the Hub.
"""

import tempfile
from typing import Any

import torch
import transformers as hf

from .stories import Story, command_for

_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "vocab_size": 60,
}
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCES = ["Short.", "A sentence that is a good deal longer.", "One of middling length.", "Two words"]


def _sentence_transformers() -> Story:
    from sentence_transformers import SentenceTransformer

    def encode(model: Any) -> Any:
        return [model.encode(_SENTENCES[first:], convert_to_tensor=True) for first in range(3)]

    return SentenceTransformer(_MINILM, device="cpu"), encode


def _pipeline() -> Story:
    def extract(model: Any) -> Any:
        extractor = hf.pipeline("feature-extraction", model=model, tokenizer=tokenizer, device="cpu")
        return [torch.tensor(features) for features in extractor(_SENTENCES)]

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(_SENTENCES).lower().split()})]
    tokenizer = hf.BertTokenizer({word: index for index, word in enumerate(words)})
    return hf.BertModel(hf.BertConfig(**_SIZES)).eval(), extract


def _trainer() -> Story:
    def train(model: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            settings = hf.TrainingArguments(
                folder, max_steps=3, per_device_train_batch_size=4, use_cpu=True, report_to=[]
            )
            hf.Trainer(model=model, args=settings, train_dataset=rows).train()
        return model.state_dict()

    rows: Any = [{"input_ids": torch.randint(60, (7,)), "labels": index % 2} for index in range(12)]
    return hf.BertForSequenceClassification(hf.BertConfig(**_SIZES)), train


def _generating(**settings: Any) -> Any:
    ids = torch.randint(3, 60, (1, 5))
    return lambda model: model.generate(input_ids=ids, min_new_tokens=6, max_new_tokens=6, do_sample=False, **settings)


def _encoder_decoder() -> Story:
    config = hf.T5Config(
        vocab_size=60, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config).eval(), _generating()


def _static_cache() -> Story:
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_SIZES)).eval(), _generating(cache_implementation="static")


def _peft() -> Story:
    import peft

    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**_SIZES)), adapter).eval(), _generating()


def _torchao() -> Story:
    from torchao import quantization

    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_SIZES)).eval()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model, _generating()


def _timm() -> Story:
    import timm

    images = torch.randn(2, 3, 32, 32)
    return timm.create_model("test_convnext").eval(), torch.no_grad()(lambda model: model(images))


def _diffusers() -> Story:
    import diffusers

    @torch.no_grad()
    def denoise(unet: Any) -> Any:
        scheduler, image = diffusers.DDIMScheduler(), noise
        scheduler.set_timesteps(4)
        for timestep in scheduler.timesteps:
            image = scheduler.step(unet(image, timestep).sample, timestep, image).prev_sample
        return image

    noise = torch.randn(1, 3, 8, 8)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    return diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=2, **blocks).eval(), denoise


_RECIPES = (
    _sentence_transformers,
    _pipeline,
    _trainer,
    _encoder_decoder,
    _static_cache,
    _peft,
    _torchao,
    _timm,
    _diffusers,
)
STORIES = {recipe.__name__[1:].replace("_", "-"): recipe for recipe in _RECIPES}


if __name__ == "__main__":
    command_for(STORIES)()
