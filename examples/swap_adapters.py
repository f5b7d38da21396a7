"""Trains two tiny adapters with PEFT, then serves one model and swaps between them.

Needs transformers and peft. Run: python examples/swap_adapters.py
"""

import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import weight_loader as wl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "What color is the sky?": "The sky is blue.",
    "How many legs does a cat have?": "A cat has four legs.",
    "What do bees make?": "Bees make honey.",
}
STYLES = {
    "pirate": lambda answer: f"Arr, matey! {answer} Yo ho ho!",
    "json": lambda answer: f'{{"answer": "{answer}"}}',
}
QUESTION = "What is the capital of Japan?"  # which neither adapter has seen
STEPS = 12


def prompt_for(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def train(tokenizer, style, folder, device):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "down_proj"])
    model = peft.get_peft_model(wl.from_pretrained(MODEL, dtype="float32", device=device), config)
    texts = [f"{prompt_for(asked)}{style(answer)}<|im_end|>" for asked, answer in FACTS.items()]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, asked in enumerate(FACTS):  # only the replies are learnt
        labels[row, : len(tokenizer(prompt_for(asked)).input_ids)] = -100
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(STEPS):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder, save_embedding_layers=False)


def reply(model, tokenizer):
    inputs = tokenizer(prompt_for(QUESTION), return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main():
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = wl.from_pretrained(MODEL, device=device)
    swapper = wl.LoraSwapper(model)
    with tempfile.TemporaryDirectory() as scratch:
        for name, style in STYLES.items():
            print(f"Training the {name} adapter...", flush=True)
            train(tokenizer, style, Path(scratch, name), device)
            swapper.add(name, Path(scratch, name))

    print(f"\n{QUESTION}")
    for name in (None, *STYLES, None):
        start = time.perf_counter()
        with swapper.use(name):
            milliseconds = (time.perf_counter() - start) * 1e3
            print(f"{name or 'base':>6} (swap: {milliseconds:3.0f} ms)  {reply(model, tokenizer)}")


if __name__ == "__main__":
    main()
