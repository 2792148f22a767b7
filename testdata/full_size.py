"""Check full-size ERNIE-4.5-VL and LongCat layers, saved by transformers, against transformers' own output.

    full_size.py MOE DEVICE [--keep DIR] [--small]

MOE is the moe binary and DEVICE its --device. The weights are random. transformers runs on the GPU, where it
needs about 30 GB, and the checkpoints take 9 GB of disk. Exits 1 on a mismatch.
"""

from __future__ import annotations

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from comparison import Subject
from make_fixtures import Fixture
from torch import nn

BATCHES = (1, 8, 600)
SHRINK = 8


def ernie_vl(shrink: int) -> tuple[nn.Module, Any, int]:
    """Return a model, its text config and its MoE layer."""
    hidden = 2560 // shrink
    config = transformers.Ernie4_5_VLMoeConfig(
        text_config={
            "hidden_size": hidden,
            "moe_intermediate_size": [1536 // shrink, 512 // shrink],
            "moe_num_experts": 64,
            "moe_k": 6,
            "moe_num_shared_experts": 2,
            "num_hidden_layers": 2,
            "intermediate_size": 8,
            "vocab_size": 8,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": 128,
        },
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2},
    )
    return transformers.Ernie4_5_VLMoeForConditionalGeneration(config), config.text_config, 1


def longcat_lite(shrink: int) -> tuple[nn.Module, Any, int]:
    config = transformers.LongcatFlashConfig(
        hidden_size=3072 // shrink,
        expert_ffn_hidden_size=1024 // shrink,
        n_routed_experts=256,
        zero_expert_num=128,
        moe_topk=12,
        routed_scaling_factor=6.0,
        num_layers=1,
        num_hidden_layers=2,
        ffn_hidden_size=8,
        vocab_size=8,
        num_attention_heads=1,
        q_lora_rank=8,
        kv_lora_rank=8,
    )
    return transformers.LongcatFlashForCausalLM(config), config, 0


@torch.no_grad()
def randomize(block: nn.Module) -> None:
    """Draw bfloat16 experts and float32 routers."""
    for name, tensor in block.state_dict(keep_vars=True).items():
        if name.endswith("e_score_correction_bias"):
            # ERNIE's trained biases lie far from 0 and close together, which leaves few bits for the scores.
            mean, spread = (40.0, 0.015) if "moe_statics" in name else (0.0, 0.5 / tensor.numel())
            tensor.data = tensor.data.float().normal_(mean, spread)
        else:
            is_router = name.endswith(("gate.weight", "classifier.weight"))
            tensor.data = tensor.data.to(torch.float32 if is_router else torch.bfloat16).normal_(0, 1.2 / math.sqrt(tensor.shape[-1]))


def save(family: str, folder: Path, shrink: int, place: torch.device) -> Subject:
    with place:
        model, config, layer = {"ernie4_5_vl_moe": ernie_vl, "longcat_flash": longcat_lite}[family](shrink)
    block = next(module for name, module in model.named_modules() if name.endswith(f"layers.{layer}.mlp"))
    randomize(block)
    model.save_pretrained(folder, max_shard_size=f"{2000 // shrink**2}MB")
    config._experts_implementation = "eager"
    return Subject(folder, Fixture(family, family, layer, 0, "", {}), config, block.to(place, torch.float32).eval())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("moe", type=Path)
    parser.add_argument("device")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the checkpoints in DIR/FAMILY")
    parser.add_argument("--small", action="store_true", help=f"divide the widths by {SHRINK}, and run transformers on the CPU")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_float32_matmul_precision("highest")
    torch.manual_seed(1)

    shrink, place = (SHRINK, torch.device("cpu")) if args.small else (1, torch.device("cuda"))
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        for family in ("ernie4_5_vl_moe", "longcat_flash"):
            subject = save(family, (args.keep or Path(scratch)) / family, shrink, place)
            for count in BATCHES:
                tokens = torch.randn(count, subject.config.hidden_size, device=place)
                # Three tokens in four are vision tokens.
                types = (torch.arange(count, device=place) % 4 > 0).int() * (family == "ernie4_5_vl_moe")
                verdict = subject.compare(args.moe, args.device, tokens, types)
                print(f"{family} layer {subject.fixture.layer}, {count} tokens, {args.device}: {verdict}", flush=True)
                passed &= verdict.passed
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
