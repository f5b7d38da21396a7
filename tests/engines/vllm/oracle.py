"""PEFT writes the adapters, and says what a model with them must answer."""

import copy

import peft
import pytest
import torch
import transformers

TOLERANCE = 2e-3  # of a log-probability in fp32; adapters move them a hundred times as far


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def write_adapter(model, folder, seed, spread=0.02, **config):
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in wrapped.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter += spread * torch.randn_like(parameter)
    wrapped.save_pretrained(folder)
    return folder


def with_adapters(model, *folders):
    if not folders:
        return model
    wrapped = peft.PeftModel.from_pretrained(copy.deepcopy(model), folders[0], "0")
    for number, folder in enumerate(folders[1:], 1):
        wrapped.load_adapter(folder, str(number))
    wrapped.base_model.set_adapter([str(number) for number in range(len(folders))])
    return wrapped.eval()


def assert_answers_as(model, prompt, reply):
    """Each token is the model's own choice, at the model's own log-probability."""
    tokens, logprobs = reply
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)
    assert logprobs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=TOLERANCE)
    assert logprobs == pytest.approx(expected.max(-1).values.tolist(), abs=TOLERANCE)


def distance(first, second):
    return max(abs(one - two) for one, two in zip(first[1], second[1], strict=True))
