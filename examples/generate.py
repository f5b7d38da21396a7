"""Loads a small chat model through weight-loader, and has it answer a question."""

import sys
import time

import torch
from transformers import AutoTokenizer

import weight_loader as wl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    question = " ".join(sys.argv[1:]) or "What is the capital of France?"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = wl.from_pretrained(MODEL, device=device)  # the first run downloads 270 MB

    with wl.open(MODEL) as checkpoint:
        started = time.perf_counter()
        size = sum(tensor.nbytes for tensor in checkpoint.load(device=device).values())
        seconds = time.perf_counter() - started
    print(f"Loaded {size / 1e6:.0f} MB onto {device} in {seconds:.3f} s")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    ).to(device)
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    reply = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"> {question}\n{reply}")


if __name__ == "__main__":
    main()
