"""Make a random model of half a million weights, for studies that need many runs on a CPU.

    python docs/examples/small_model.py demos.jsonl FOLDER

It knows nothing until sft.py has trained it. Its tokenizer is fitted to the demonstrations, so that
a task's fixed sentences are a token each, and an episode is a few dozen tokens.
"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
# These never merge with their neighbours: a digit, Wordle's letters, marks and words, and the tag
# with which Countdown starts a reply.
ALONE = r"\d| ?\b[A-Z]\b|[A-Z]{5}|<think>"


def fitted_tokenizer(texts, alone):
    tokenizer, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel
    apart = pre_tokenizers.Split(Regex(alone), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [apart, as_bytes(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=SPECIAL,
        initial_alphabet=as_bytes.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=TEMPLATE
    )


def main(demos, folder, alone=ALONE):
    texts = []
    for line in Path(demos).read_text().splitlines():
        texts += [message["content"] for message in json.loads(line)["messages"]]
    tokenizer = fitted_tokenizer(texts, alone)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"The random model has {model.num_parameters():,} weights and {len(tokenizer)} tokens.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
