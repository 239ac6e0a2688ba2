"""Every causal language model of transformers, shrunk, against eager: `python -m scripts.causal_models`."""

import collections
import logging
import os
import signal
import sys
import tempfile
import warnings
from typing import Any

import click
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import orchestrator
from orchestrator import compiler

_SIZES = {
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts_per_tok moe_topk moe_k",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"
    " num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "head_dim kv_channels rotary_dim v_head_dim kv_lora_rank q_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim",
    64: "hidden_size n_embd d_model emb_dim embed_dim word_embed_proj_dim embedding_size",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim moe_intermediate_size ffn_hidden_size dff d_inner"
    " shared_expert_intermediate_size",
    128: "vocab_size",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
}
_LARGEST = 30_000_000
_PATIENCE = 600


@click.command()
@click.argument("names", nargs=-1)
def main(names: list[str]) -> None:
    """Compile the models of these types, or all, each in a process of its own. Exit 1 if any differs from eager."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    compiler.preload()
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        os.environ.setdefault("ORCHESTRATE_CACHE_DIR", folder)
        for name in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            verdict = _in_a_child(name)
            counts[verdict.partition(":")[0]] += 1
            print(f"{name}: {verdict}", flush=True)
    print(", ".join(f"{count} {word}" for word, count in counts.most_common()))
    sys.exit("WRONG" in counts)


def shrunk(name: str) -> tuple[Any, dict[str, Any]]:
    """The model and its arguments. It raises if the model's settings do not allow these sizes."""
    defaults = transformers.AutoConfig.for_model(name)
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if vars(defaults).get(key) is not None}
    config = transformers.AutoConfig.for_model(name, **sizes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > _LARGEST:
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    ids = torch.randint(2, 100, (2, 6))
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    return transformers.AutoModelForCausalLM.from_config(config).eval(), {"input_ids": ids, "attention_mask": mask}


def judge(name: str) -> str:
    try:
        model, arguments = shrunk(name)
        expected = model(**arguments).logits
    except Exception as error:
        return f"skipped: {type(error).__name__}"
    fast = orchestrator.compile(model)
    for _ in range(2):
        torch.testing.assert_close(fast(**arguments).logits, expected, atol=1e-3, rtol=1e-3, equal_nan=True)
    root, *parts = orchestrator.explain(fast).parts
    if root.status == "compiled":
        return "whole"
    return f"split: {sum(part.status == 'compiled' for part in parts)} parts compiled; {root.reasons[0]}"


def _in_a_child(name: str) -> str:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(_PATIENCE)
        try:
            verdict = judge(name)
        except BaseException as error:
            verdict = f"WRONG: {type(error).__name__}: {error}"
        os.write(writer, " ".join(verdict.split())[:400].encode())
        os._exit(0)
    os.close(writer)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with os.fdopen(reader) as pipe:
        return f"WRONG: ended with status {status}" if status else pipe.read()


if __name__ == "__main__":
    main()
