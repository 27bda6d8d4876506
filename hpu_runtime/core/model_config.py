"""A decoder's architecture, read from the config spellings of transformers 4 and 5."""

import hashlib
from dataclasses import dataclass

from hpu_runtime.core.errors import InputError, require_choice
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.core.moe_config import MoeConfig
from hpu_runtime.core.rope_config import RopeConfig
from hpu_runtime.core.settings import MOST_TOKENS

_MOST_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one entry a layer; None attends to everything
    rope: RopeConfig
    norm_eps: float
    tie_word_embeddings: bool
    dtype: str | None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    moe: MoeConfig | None = None

    @classmethod
    def read(
        cls,
        file: JsonFile,
        *,
        default_positions: int,
        default_head_dim: int | None = None,
        default_eps: float = 1e-6,
        default_theta: float = 1e4,
    ) -> "ModelConfig":
        """The keys that all families spell alike."""
        if file.has("quantization_config"):
            method = file.section("quantization_config").values.get("quant_method")
            raise InputError(
                f"the checkpoint is quantised ({method!r}), which is not supported; use a bf16 or fp16 one"
            )
        file.choice("hidden_act", ["silu", "swish"], "silu")
        hidden_size, heads = file.integer("hidden_size"), file.integer("num_attention_heads")
        kv_heads = file.integer("num_key_value_heads", heads)
        head_dim = file.integer("head_dim", default_head_dim or hidden_size // heads)
        if heads % kv_heads or head_dim % 2:
            raise InputError(
                f"{file.name} has {heads} attention heads of size {head_dim} and {kv_heads} key-value heads; "
                "num_attention_heads must be a multiple of num_key_value_heads, and head_dim even"
            )
        dtype = file.values.get("dtype") or file.values.get("torch_dtype")
        return cls(
            vocab_size=file.integer("vocab_size", most=MOST_TOKENS),
            hidden_size=hidden_size,
            intermediate_size=file.integer("intermediate_size"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            windows=(None,) * file.integer("num_hidden_layers", most=_MOST_LAYERS),
            rope=RopeConfig.read(file, default_positions, default_theta),
            norm_eps=file.number("rms_norm_eps", default_eps),
            tie_word_embeddings=file.flag("tie_word_embeddings"),
            dtype=dtype if isinstance(dtype, str) else None,
        )

    @property
    def fingerprint(self) -> str:
        """Tells architectures apart. Stored files hold it, so it must stay the same from release to release."""
        sizes = (self.vocab_size, self.intermediate_size, self.num_heads, self.num_kv_heads, self.head_dim)
        options = (self.tie_word_embeddings, self.qkv_bias, self.output_bias, self.mlp_bias, self.qk_norm)
        scales = (self.attention_scale or 0, self.embedding_scale, self.residual_scale, self.logits_divisor)
        numbers = tuple(map(float, (self.norm_eps, self.rope.theta, self.rope.factor, *scales)))
        moe = self.moe and (
            self.moe.routing.num_experts,
            self.moe.routing.top_k,
            self.moe.inner_size,
            sorted(self.moe.layers),
        )
        digest = hashlib.sha256(repr((sizes, options, numbers, self.windows, *(moe or ()))).encode()).hexdigest()
        return f"{len(self.windows)} layers of {self.hidden_size}, {digest[:12]}"

    @property
    def layer_parameters(self) -> int:
        """The matmul weights that one token meets in all layers."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        inner = [self.intermediate_size] * len(self.windows)
        if self.moe:
            for layer in self.moe.layers:
                inner[layer] = self.moe.routing.top_k * self.moe.inner_size + self.moe.shared_inner_size
        return self.hidden_size * (len(inner) * attention + 3 * sum(inner))


def read_windows(file: JsonFile, layers: int, first_window_layer: int = 0) -> tuple[int | None, ...]:
    """Each layer's sliding window. `layer_types` decides where the config has it."""
    # Only here does a null differ from an absent key: it turns the default window off.
    window = None if file.values.get("sliding_window", 1) is None else file.integer("sliding_window", 4096)
    if not file.has("layer_types"):
        return tuple(window if layer >= first_window_layer else None for layer in range(layers))
    types = file.items("layer_types")
    if len(types) != layers:
        raise InputError(f"layer_types in {file.name} has {len(types)} entries; it needs one a layer ({layers})")
    for layer_type in types:
        require_choice(f"an entry of layer_types in {file.name}", layer_type, ["full_attention", "sliding_attention"])
    return tuple(window if layer_type == "sliding_attention" else None for layer_type in types)
