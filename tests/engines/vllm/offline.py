"""`vllm.LLM` as the tests run it. As a script, it prints the default loader's reply."""

import json
import sys
from contextlib import contextmanager

import vllm


@contextmanager
def running(model, extra=None, **settings):
    defaults = {"load_format": "weight_loader", "dtype": "float32", "skip_tokenizer_init": True}
    llm = vllm.LLM(
        str(model),
        model_loader_extra_config=extra or {},
        enforce_eager=True,
        max_model_len=512,
        **(defaults | settings),
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def complete(llm, prompt, tokens):
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, logprobs=0, ignore_eos=True, detokenize=False
    )
    output = llm.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)[0].outputs[0]
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return list(output.token_ids), [step[token].logprob for token, step in steps]


if __name__ == "__main__":
    model, ranks, prompt, tokens = json.loads(sys.argv[1])
    with running(model, load_format="auto", tensor_parallel_size=ranks) as llm:
        print("reply:", json.dumps(complete(llm, prompt, tokens)))
