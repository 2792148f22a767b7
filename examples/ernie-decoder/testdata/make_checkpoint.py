"""Writes a tiny ERNIE-4.5-VL checkpoint beside this script, and transformers' hidden states for one prompt.

Needs torch and transformers 5.17.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import Ernie4_5_VLMoeConfig, Ernie4_5_VLMoeForConditionalGeneration

HERE = Path(__file__).parent
HIDDEN = 48


def make_model() -> Ernie4_5_VLMoeForConditionalGeneration:
    config = Ernie4_5_VLMoeConfig(
        text_config={
            "vocab_size": 8,
            "hidden_size": HIDDEN,
            "intermediate_size": 64,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "moe_intermediate_size": [16, 8],
            "moe_num_experts": 6,
            "moe_k": 2,
            # A small base makes every pair turn enough to matter over a short prompt.
            "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 2, 2]},
        },
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2},
    )
    model = Ernie4_5_VLMoeForConditionalGeneration(config).eval()
    for name, parameter in model.model.language_model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(std=0.05 if "bias" in name else parameter.shape[-1] ** -0.5)
    return model


def make_positions(model: Ernie4_5_VLMoeForConditionalGeneration) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the types [T] and positions [3, T] of text, an image, text, a video of two frames, and text."""
    types: list[int] = []
    positions = torch.zeros(3, 0, dtype=torch.long)
    for token_type, grid in [(0, [4]), (1, [1, 2, 3]), (0, [3]), (2, [2, 2, 2]), (0, [3])]:
        start = int(positions.max()) + 1 if types else 0
        if token_type == 0:
            span = (start + torch.arange(grid[0])).expand(3, -1)
        else:
            span = model.model.get_vision_position_ids(start, torch.tensor(grid))
        types += [token_type] * span.shape[1]
        positions = torch.cat([positions, span], dim=1)
    return torch.tensor(types), positions


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = make_model()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        shutil.copy(Path(folder, "config.json"), HERE)
        tensors = load_file(Path(folder, "model.safetensors"))
        decoder = {name: tensor for name, tensor in tensors.items() if name.startswith(("model.layers.", "model.norm."))}
        save_file(decoder, HERE / "model.safetensors")

    types, positions = make_positions(model)
    embeddings = torch.randn(len(types), HIDDEN)
    stack = model.model.language_model
    states: list[torch.Tensor] = []
    for module in [*stack.layers, stack.norm]:
        module.register_forward_hook(lambda _module, _inputs, output: states.append(output[0]))
    stack(inputs_embeds=embeddings[None], position_ids=positions[:, None], moe_mm_token_type_ids=types[None], use_cache=False)
    case = {"input": embeddings, "token_type": types, "positions": positions.float()} | {f"hidden.{i}": s for i, s in enumerate(states)}
    save_file(case, HERE / "case.safetensors")


if __name__ == "__main__":
    main()
