"""Two classic mistakes under Hugging Face's Trainer. Each error names the table that is too small.

Needs `pip install transformers accelerate`, and downloads nothing.
"""

import tempfile

import tokenizers
import transformers

import gpuguard

gpuguard.install()

WORDS = ["[PAD]", "the", "film", "was", "very", "good", "bad"]


def train(texts: list[str], new_words: list[str]) -> None:
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[PAD]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]")
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    tokenizer.add_tokens(new_words)  # and no model.resize_token_embeddings
    with tempfile.TemporaryDirectory() as folder:
        transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, max_steps=2, report_to=[], disable_tqdm=True, save_strategy="no"),
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=[tokenizer(text) for text in texts],  # and no truncation
        ).train()


for title, texts, new_words in [
    ("A word was added to the tokenizer", ["the film was good", "the film was superb"], ["superb"]),
    ("A text is too long", ["the film was very very very very very very bad"], []),
]:
    try:
        train(texts, new_words)
    except gpuguard.OutOfRangeError as error:
        print(f"# {title}\n{error}\n")
