"""Write GGUF fixtures whose expected values come from Hugging Face transformers.

    make_layers.py OUT_DIR TABLE... [--seed N]

The table is a JSON list of Layer objects. README.md describes the files written.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from make_fixtures import Fixture, Tensors, arguments, clear, draw, pop_stacks, read_tables, write_case

# From the names of transformers, and of pop_stacks, to those of GGUF.
NAMES = {
    "gate.weight": "ffn_gate_inp.weight",
    "router.weight": "ffn_gate_inp.weight",
    "router.bias": "ffn_gate_inp.bias",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "gate.moe_statics.e_score_correction_bias": "exp_probs_b.bias",
    "shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    "gate_up_proj.weight": "ffn_gate_up_exps.weight",
} | {
    source: target
    for part in ("gate", "up", "down")
    for source, target in {
        f"{part}_proj.weight": f"ffn_{part}_exps.weight",
        f"{part}_proj.bias": f"ffn_{part}_exps.bias",
        f"shared_expert.{part}_proj.weight": f"ffn_{part}_shexp.weight",
        f"shared_experts.{part}_proj.weight": f"ffn_{part}_shexp.weight",
    }.items()
}


@dataclass(frozen=True)
class Layer:
    """One row of the table. `keys` follow the architecture's name, beside those that every file has."""

    fixture: Fixture
    architecture: str
    keys: dict[str, bool | int | float]
    fused: bool = False
    tensors_per_part: int = 0


def gguf_tensors(layer: Layer, state: Tensors) -> Tensors:
    """Return the block's tensors under GGUF's names, after a norm that is no part of it."""
    stacks = pop_stacks(layer.fixture, state)
    if layer.fused:
        stacks["gate_up_proj.weight"] = torch.cat([stacks.pop("gate_proj.weight"), stacks.pop("up_proj.weight")], 1)
    norm = {"ffn_norm.weight": torch.ones(layer.fixture.text_config["hidden_size"])}
    return norm | {NAMES[name]: tensor for name, tensor in (state | stacks).items()}


def add_tensor(writer: gguf.GGUFWriter, name: str, tensor: torch.Tensor) -> None:
    if "ffn_gate_inp" in name or name.endswith(".bias"):
        tensor = tensor.float()
    if tensor.dtype == torch.bfloat16:
        raw = tensor.contiguous().view(torch.int16).numpy()
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, tensor.contiguous().numpy())


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_layer(layer: Layer, folder: Path, seed: int) -> None:
    state, case = draw(layer.fixture, seed)
    tensors = gguf_tensors(layer, state)
    clear(folder)
    writer = gguf.GGUFWriter(folder / "model.gguf", layer.architecture, split_max_tensors=layer.tensors_per_part)
    experts, hidden = tensors["ffn_gate_inp.weight"].shape
    keys = {
        "block_count": layer.fixture.text_config["num_hidden_layers"],
        "embedding_length": hidden,
        "expert_count": experts,
        "expert_used_count": case["ids"].shape[1],
    } | layer.keys
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{layer.architecture}.{key}", value, kind)
    for name, tensor in tensors.items():
        add_tensor(writer, f"blk.{layer.fixture.layer}.{name}", tensor)
    finish(writer)
    write_case(layer.fixture, folder, case, file=min(path.name for path in folder.glob("*.gguf")))


def main() -> None:
    args = arguments(__doc__).parse_args()
    for row in read_tables(args.tables):
        layer = Layer(Fixture(**row.pop("fixture")), **row)
        write_layer(layer, args.out_dir / layer.fixture.name, args.seed)
        print(layer.fixture.name)


if __name__ == "__main__":
    main()
