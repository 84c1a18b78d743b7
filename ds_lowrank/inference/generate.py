"""Generates continuations of prompts."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from ds_lowrank.data.model_tokenizer import load_prompt_tokenizer as load_plain_tokenizer
from ds_lowrank.errors import UserError
from ds_lowrank.integrations.hf_model import LowRankForCausalLM
from ds_lowrank.pretrained.source import get_max_seq_len


def load_prompt_tokenizer(model: Any, name: str) -> Any:
    """Load the tokenizer `name`. Low-rank models use no special tokens; other models may expect a BOS token."""
    tokenizer = load_plain_tokenizer(name)
    if isinstance(model, LowRankForCausalLM) or name == "bytes":
        return tokenizer
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def generate_continuations(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[str],
    max_new_tokens: int,
    sampling: dict[str, Any],
    trained_seq_len: int | None,
) -> list[str]:
    """Return the generated text for each of `prompts`, which run as one batch.

    `sampling` has keyword arguments for `model.generate`; if it is empty, decoding is greedy. Exceeding
    `trained_seq_len`, the sequence length of training, logs a warning.
    """
    eos_token_id, is_lowrank = tokenizer.eos_token_id, isinstance(model, LowRankForCausalLM)
    encoded = [_encode_prompt(tokenizer, text, add_special_tokens=not is_lowrank) or [eos_token_id] for text in prompts]
    vocab_size = model.get_input_embeddings().num_embeddings
    if (max_id := max(map(max, encoded))) >= vocab_size:
        raise UserError(f"The prompt has token id {max_id}, past the model's vocabulary of {vocab_size}.")
    seq_len = max(map(len, encoded)) + max_new_tokens
    if not is_lowrank and seq_len > (limit := get_max_seq_len(model)):
        raise UserError(f"The prompt and --max-new-tokens total {seq_len} tokens; the model's maximum is {limit}.")
    if is_lowrank and trained_seq_len and seq_len > trained_seq_len:
        logging.getLogger(__name__).warning(
            f"The text may reach {seq_len:,} tokens, and degrades beyond the training --seq-len {trained_seq_len:,}."
        )

    sequences = [torch.tensor(ids, device=model.device) for ids in encoded]
    ids = pad_sequence(sequences, batch_first=True, padding_value=eos_token_id, padding_side="left")
    mask = pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True, padding_side="left")
    generated = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=max_new_tokens,
        do_sample=bool(sampling),
        use_cache=True,
        eos_token_id=model.generation_config.eos_token_id or eos_token_id,
        pad_token_id=eos_token_id,
        suppress_tokens=list(range(len(tokenizer), vocab_size)) or None,  # ids that only pad the vocabulary
        **sampling,
    )
    texts = []
    for prompt, new_ids in zip(encoded, generated[:, ids.shape[1] :].tolist(), strict=True):
        # Decoded after the prompt, or SentencePiece would drop the space before the first word.
        prefix, text = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (prompt, prompt + new_ids))
        texts.append(text.removeprefix(prefix))
    return texts


def _encode_prompt(tokenizer: Any, prompt: str, add_special_tokens: bool) -> list[int]:
    try:
        prompt.encode()
    except UnicodeError:
        raise UserError("--prompt is not UTF-8 text.") from None
    return tokenizer(prompt, add_special_tokens=add_special_tokens).input_ids
