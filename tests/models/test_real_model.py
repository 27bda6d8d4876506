"""The README's model, from the hub."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hpu_runtime import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Write a haiku about rain. " * 25, "Übersetze: 你好 🙂"]


@pytest.mark.hub
def test_smollm2_gives_the_greedy_tokens_of_transformers(device):
    llm = LLM(MODEL, device=device, dtype="float32", max_model_len=512, num_gpu_blocks_override=16)
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(conversations, SamplingParams(max_tokens=12))
    oracle, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), llm.get_tokenizer()
    for conversation, result in zip(conversations, results, strict=True):
        inputs = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
        expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=12)[0].tolist()
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected
        assert result.outputs[0].text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
    assert results[0].outputs[0].text == "The capital of France is Paris."
    assert llm.stats().graphs_built_after_warmup == 0
