"""Check every MoE layer of a trained text model against transformers, on hidden states from real text.

    published.py MOE DEVICE MODEL [--text FILE] [--tokens N]

MOE is the moe binary and DEVICE its --device. MODEL is a folder, or the name of a Hugging Face repository, which
is downloaded. transformers runs the whole model in float32 on the CPU. Exits 1 on a mismatch.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import transformers
from comparison import Subject
from huggingface_hub import snapshot_download
from make_fixtures import FAMILIES, Fixture
from torch import Tensor, nn


@torch.no_grad()
def block_inputs(model: nn.Module, blocks: list[nn.Module], token_ids: Tensor) -> dict[nn.Module, Tensor]:
    inputs: dict[nn.Module, Tensor] = {}

    def record(block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[block] = arguments[0].flatten(0, -2).clone()

    hooks = [block.register_forward_pre_hook(record) for block in blocks]
    model(token_ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("moe", type=Path)
    parser.add_argument("device")
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: the model's README.md")
    parser.add_argument("--tokens", type=int, default=512, help="how much of the text to use")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    folder = Path(args.model if Path(args.model).is_dir() else snapshot_download(args.model))
    text = (args.text or folder / "README.md").read_text(encoding="utf-8")
    token_ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, : args.tokens]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    family = model.config.model_type.removesuffix("_text")
    blocks = {
        int(name.split(".")[-2]): module for name, module in model.named_modules() if type(module).__name__ == FAMILIES[family].block_class
    }
    inputs = block_inputs(model, list(blocks.values()), token_ids)

    passed = bool(blocks)
    for layer, block in blocks.items():
        subject, tokens = Subject(folder, Fixture(family, family, layer, 0, "", {}), model.config, block), inputs[block]
        verdict = subject.compare(args.moe, args.device, tokens, torch.zeros(len(tokens), dtype=torch.int32))
        print(f"{family} layer {layer}, {len(tokens)} tokens, {args.device}: {verdict}", flush=True)
        passed &= verdict.passed
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
