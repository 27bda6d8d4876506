"""Our engine and vLLM's behind one face, with random weights of a published model's shape."""

import gc
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

ARCHITECTURES = {
    "llama-3.1-8b": "LlamaForCausalLM",
    "qwen3-30b-a3b": "Qwen3MoeForCausalLM",
    "granite-4.0-h-tiny": "GraniteMoeHybridForCausalLM",
}
ENGINES: dict[str, dict[str, Any]] = {
    "vLLM": {},
    "triton": {},
    "vLLM-fp8": {"quantization": "fp8"},
    "fp8": {"quantization": "fp8"},
    "fp8-cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "static": {"kernels": "static"},
}
PEERS = {"triton": "vLLM", "fp8": "vLLM-fp8"}
LIMITS = {"max_model_len": 16384, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
SAMPLING = {"temperature": 0.8, "top_p": 0.9}
_SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "enable_prefix_caching": False,
    "mamba_ssm_cache_dtype": "float32",
}


def write_config(model: str, folder: str) -> None:
    from hpu_runtime.planning.presets import PRESETS  # not above, where vLLM's timed processes would import it too

    Path(folder, "config.json").write_text(json.dumps({"architectures": [ARCHITECTURES[model]], **PRESETS[model]}))


def config_folder(model: str) -> str:
    """The same in every run, because vLLM's cache of compiled code goes by the model's path."""
    folder = Path.home() / ".cache" / "hpu-runtime-benchmarks" / model
    folder.mkdir(parents=True, exist_ok=True)
    write_config(model, str(folder))
    return str(folder)


class RandomWeights:
    """For vLLM's worker. Its own dummy weights are so small that logits are flat, and cards draw less power."""

    def randomize(self) -> None:
        for name, weight in self.get_model().named_parameters():
            if weight.element_size() == 1 or "scale" in name:
                continue
            mean, deviation = (0, weight.shape[-1] ** -0.5) if weight.dim() > 1 else (1, 0.1)
            weight.data.normal_(-mean if name.endswith(".A") else mean, deviation)


class Engine:
    def __init__(self, name: str, folder: str, **settings: Any) -> None:
        self.is_peer = name in PEERS.values()
        self._vocab_size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
        if self.is_peer:
            import vllm as package

            settings["worker_extension_cls"] = "benchmarks.engines.RandomWeights"
        else:
            import hpu_runtime as package
        self._params = package.SamplingParams
        self.llm = package.LLM(folder, **_SETTINGS | LIMITS | ENGINES[name] | settings)
        if self.is_peer:
            self.llm.collective_rpc("randomize")
            torch.backends.cuda.enable_cudnn_sdp(True)  # importing vLLM turns it off, which would slow `static`

    def seconds(self, batch: int, length: int, tokens: int) -> float:
        """To generate so many greedy tokens for a batch of prompts."""
        prompts, params = (
            self._prompts([length] * batch),
            self._params(temperature=0, max_tokens=tokens, ignore_eos=True),
        )
        began = time.perf_counter()
        results = self.llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - began
        assert all(len(result.outputs[0].token_ids) == tokens for result in results)
        return elapsed

    def stream(self, lengths: Sequence[int], outputs: Sequence[int], **sampling: float) -> Iterator[int]:
        """Yields a request's index for each of its tokens."""
        params = [self._params(max_tokens=each, ignore_eos=True, detokenize=False, **sampling) for each in outputs]
        prompts = self._prompts(lengths)
        return (
            self._peer_stream(prompts, params) if self.is_peer else (r.index for r in self.llm.stream(prompts, params))
        )

    def close(self) -> None:
        if self.is_peer:
            self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        gc.collect()
        torch.cuda.empty_cache()

    def _prompts(self, lengths: Sequence[int]) -> list[dict[str, list[int]]]:
        random = np.random.default_rng(0)
        return [{"prompt_token_ids": random.integers(0, self._vocab_size, each).tolist()} for each in lengths]

    def _peer_stream(self, prompts: Sequence[Any], params: Sequence[Any]) -> Iterator[int]:
        from vllm.sampling_params import RequestOutputKind

        engine = self.llm.llm_engine
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            own.output_kind = RequestOutputKind.DELTA
            engine.add_request(str(index), prompt, own)
        while engine.has_unfinished_requests():
            for result in engine.step():
                yield from [int(result.request_id)] * len(result.outputs[0].token_ids)
