"""Published models' shapes, with random weights."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from transformers import PreTrainedModel
from transformers.models.ernie4_5_vl_moe import Ernie4_5_VLMoeTextConfig, Ernie4_5_VLMoeTextModel


def qwen3(layers: int = 48) -> PreTrainedModel:
    """Qwen3-30B-A3B."""
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=layers, head_dim=128, norm_topk_prob=True))


def ernie(layers: int = 28) -> PreTrainedModel:
    """The text stack of ERNIE-4.5-VL-28B-A3B."""
    return Ernie4_5_VLMoeTextModel(Ernie4_5_VLMoeTextConfig(num_hidden_layers=layers))


def longcat(layers: int = 8) -> PreTrainedModel:
    """As many layers with the experts of LongCat-Flash-Lite as fit an H100."""
    config = transformers.LongcatFlashConfig(
        hidden_size=3072,
        num_layers=layers,
        num_hidden_layers=2 * layers,
        num_attention_heads=32,
        ffn_hidden_size=6144,
        expert_ffn_hidden_size=1024,
        n_routed_experts=256,
        zero_expert_num=128,
    )
    return transformers.LongcatFlashForCausalLM(config)


MODELS: dict[str, Callable[..., PreTrainedModel]] = {"qwen3": qwen3, "ernie": ernie, "longcat": longcat}


def hollow(name: str, layers: int | None) -> PreTrainedModel:
    """Returns a model in bf16 whose parameters have no memory yet."""
    torch.set_default_dtype(torch.bfloat16)
    with init_empty_weights(include_buffers=False):
        model = MODELS[name](*[layers] if layers else []).eval()
    torch.set_default_dtype(torch.float32)
    return model


def fill(model: PreTrainedModel, device: str, share_layers: bool = False) -> None:
    """Gives a model the same random weights each time. With `share_layers`, all layers use the memory of one. "meta" frees them."""
    torch.manual_seed(0)

    @functools.cache
    def values(name: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        t = torch.empty(shape, dtype=dtype, device=device)
        return t.zero_() if "bias" in name else t.fill_(1) if t.dim() == 1 else t.normal_(0, 0.02)

    parameters = {
        name: values(re.sub(r"layers\.\d+", "", name) if share_layers else name, p.shape, p.dtype).detach()
        for name, p in model.named_parameters(remove_duplicate=False)
    }
    model.load_state_dict(parameters, assign=True, strict=False)
    if device != "meta":
        model.to(device)  # the buffers


def write_qwen3_q4_k(path: Path, layers: int | None) -> None:
    """Writes Qwen3-30B-A3B as a GGUF with Q4_K experts. The matrices but for routers and embeddings are holes in the file, so zero."""
    model = hollow("qwen3", layers)
    config = model.config
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, config.num_hidden_layers)
    shapes = {names.get_name(name, (".weight",)): p.shape for name, p in model.named_parameters() if ".experts." not in name}
    count, width, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
    for n in range(config.num_hidden_layers):
        shapes |= {f"blk.{n}.ffn_{part}_exps.weight": (count, width, hidden) for part in ("gate", "up")}
        shapes[f"blk.{n}.ffn_down_exps.weight"] = (count, hidden, width)
    sizes = {}
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType["Q4_K" if "_exps" in name else "F32" if len(shape) == 1 or "gate_inp" in name else "F16"]
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        sizes[name] = int(np.prod(stored))
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), sizes[name], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    random = np.random.default_rng(0)
    with path.open("r+b") as file:
        offset = gguf.GGUFWriter.ggml_pad(path.stat().st_size, writer.data_alignment)
        for name, shape in shapes.items():
            file.seek(offset)
            if len(shape) == 1:
                file.write(np.ones(shape, np.float32))
            elif "gate_inp" in name:
                file.write(0.02 * random.standard_normal(shape, np.float32))
            elif "token_embd" in name:
                file.write(random.standard_normal((1000, hidden)).astype(np.float16))  # the tokens that prompts use
            offset += gguf.GGUFWriter.ggml_pad(sizes[name], writer.data_alignment)
        file.truncate(offset)
