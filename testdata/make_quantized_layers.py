"""Write GGUF fixtures that ggml quantizes, and whose expected values come from transformers.

make_quantized_layers.py OUT_DIR
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import gguf
import numpy as np
import torch
from ggml_library import add_encoded, quantize, uneven_weights
from make_fixtures import MIN_MARGIN, Tensors, write_json, write_tensors
from make_layers import finish
from torch import Tensor
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.ernie4_5_moe import modeling_ernie4_5_moe as ernie
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

# Each architecture's family, and the note on its fixture.
FACTS = {
    "qwen3moe": ("qwen3_moe", "Q4_K gate and up, Q6_K down."),
    "ernie4_5-moe": ("ernie4_5_moe", "Q8_0, after a dense block."),
    "deepseek2": ("deepseek_v3", "Q4_K gate and up, Q5_0 down, a Q8_0 shared expert. Two parts."),
    "gpt-oss": ("gpt_oss", "MXFP4, in the second of two MoE blocks."),
}


class Model:
    """Draws tensors, stores them in a GGUF and returns their dequantized values."""

    def __init__(
        self, folder: Path, rng: np.random.Generator, arch: str, blocks: int, H: int, W: int, E: int, k: int, split_after: int = 0
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rng, self.arch, self.shape = folder, rng, arch, (H, W, E)
        self.writer = gguf.GGUFWriter(folder / "model.gguf", arch, split_max_tensors=split_after)
        self.writer.add_quantization_version(2)
        self.keys(block_count=blocks, embedding_length=H, expert_count=E, expert_used_count=k, expert_feed_forward_length=W)

    def keys(self, **values: float) -> None:
        adders = {int: self.writer.add_uint32, float: self.writer.add_float32, bool: self.writer.add_bool}
        for key, value in values.items():
            adders[type(value)](f"{self.arch}.{key}", value)

    def tensor(self, layer: int, name: str, values: np.ndarray, kind: str = "F32") -> Tensor:
        raw, decoded = quantize(values, kind)
        add_encoded(self.writer, f"blk.{layer}.{name}", raw, values.shape, kind)
        return torch.from_numpy(decoded)

    def bias(self, layer: int, name: str, shape: Sequence[int], spread: float) -> Tensor:
        return self.tensor(layer, f"{name}.bias", self.rng.normal(0, spread, shape))

    def router(self, layer: int) -> Tensor:
        H, _, E = self.shape
        return self.tensor(layer, "ffn_gate_inp.weight", uneven_weights(self.rng, (E, H)))

    def ffn(self, layer: int, suffix: str, width: int, kinds: Sequence[str], experts: Sequence[int] = (), gain: int = 1) -> list[Tensor]:
        H = self.shape[0]
        parts = [("gate", (width, H), gain), ("up", (width, H), gain), ("down", (H, width), 1)]
        return [
            self.tensor(layer, f"ffn_{part}{suffix}.weight", scale * uneven_weights(self.rng, (*experts, *shape)), kind)
            for (part, shape, scale), kind in zip(parts, kinds, strict=True)
        ]

    def routed_state(self, layer: int, kinds: Sequence[str]) -> Tensors:
        _, W, E = self.shape
        gate, up, down = self.ffn(layer, "_exps", W, kinds, (E,))
        return {"gate.weight": self.router(layer), "experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}

    def shared_state(self, layer: int, width: int, kinds: Sequence[str]) -> Tensors:
        names = [f"shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")]
        return dict(zip(names, self.ffn(layer, "_shexp", width, kinds), strict=True))

    @torch.no_grad()
    def write(
        self,
        layer: int,
        T: int,
        block: torch.nn.Module,
        state: Tensors,
        router: torch.nn.Module,
        select: Callable[[Tensor], tuple[Tensor, Tensor | bool]],
    ) -> None:
        """`select` maps router logits to the experts' selection scores and a mask of usable tokens."""
        finish(self.writer)
        block.load_state_dict(state)
        block.eval()
        x = torch.from_numpy(self.rng.standard_normal((200 * T, self.shape[0])).astype(np.float32))
        scores, usable = select(router(x)[0])
        usable = usable & (-scores.topk(router.top_k + 1).values.diff() > MIN_MARGIN).all(1)
        x, scores = x[usable][:T], scores[usable][:T]
        assert len(x) == T
        _, weights, ids = router(x)
        order = scores.gather(1, ids).argsort(descending=True)
        output = block(x[None])
        output = output[0] if isinstance(output, tuple) else output
        case = {"input": x, "output": output[0], "ids": ids.gather(1, order).int(), "weights": weights.gather(1, order)}
        write_tensors(self.folder / "case.safetensors", case)
        first = min(path.name for path in self.folder.glob("*.gguf"))
        family, note = FACTS[self.arch]
        write_json(self.folder / "case.json", {"layer": layer, "file": first, "family": family, "note": note})


def qwen3moe(folder: Path, rng: np.random.Generator, T: int, H: int, W: int, E: int, k: int) -> None:
    model = Model(folder, rng, "qwen3moe", 1, H, W, E, k)
    state = model.routed_state(0, ("Q4_K", "Q4_K", "Q6_K"))
    block = qwen.Qwen3MoeSparseMoeBlock(
        qwen.Qwen3MoeConfig(
            hidden_size=H,
            moe_intermediate_size=W,
            num_experts=E,
            num_experts_per_tok=k,
            norm_topk_prob=True,
            experts_implementation="eager",
        )
    )
    model.write(0, T, block, state, block.gate, lambda logits: (logits.softmax(1), True))


def ernie4_5_moe(folder: Path, rng: np.random.Generator, T: int, H: int, W: int, E: int, k: int, shared: int, dense: int) -> None:
    model, kinds = Model(folder, rng, "ernie4_5-moe", dense + 1, H, W, E, k), ["Q8_0"] * 3
    model.keys(
        feed_forward_length=2 * W,
        leading_dense_block_count=dense,
        interleave_moe_layer_step=1,
        expert_shared_count=shared,
        expert_shared_feed_forward_length=shared * W,
    )
    for layer in range(dense):
        model.ffn(layer, "", 2 * W, kinds)
    bias = model.bias(dense, "exp_probs_b", (1, E), 0.5 / E)
    state = model.routed_state(dense, kinds) | model.shared_state(dense, shared * W, kinds)
    state["gate.moe_statics.e_score_correction_bias"] = bias
    block = ernie.Ernie4_5_MoeSparseMoeBlock(
        ernie.Ernie4_5_MoeConfig(
            hidden_size=H,
            moe_intermediate_size=W,
            moe_num_experts=E,
            moe_k=k,
            moe_num_shared_experts=shared,
            experts_implementation="eager",
        )
    )
    model.write(dense, T, block, state, block.gate, lambda logits: (logits.softmax(1) + bias, True))


def deepseek2(
    folder: Path,
    rng: np.random.Generator,
    T: int,
    H: int,
    W: int,
    E: int,
    k: int,
    groups: int,
    groups_used: int,
    scale: float,
    shared: int,
    dense: int,
    kinds: Sequence[str],
    split_after: int = 0,
) -> None:
    model = Model(folder, rng, "deepseek2", dense + 1, H, W, E, k, split_after)
    model.keys(
        feed_forward_length=2 * W,
        leading_dense_block_count=dense,
        expert_shared_count=shared,
        expert_group_count=groups,
        expert_group_used_count=groups_used,
        expert_gating_func=2,
        expert_weights_scale=scale,
        expert_weights_norm=True,
    )
    for layer in range(dense):
        model.ffn(layer, "", 2 * W, kinds)
    bias = model.bias(dense, "exp_probs_b", (E,), 0.1)
    state = model.routed_state(dense, kinds) | model.shared_state(dense, shared * W, ["Q8_0"] * 3)
    state["gate.e_score_correction_bias"] = bias
    block = deepseek.DeepseekV3MoE(
        deepseek.DeepseekV3Config(
            hidden_size=H,
            moe_intermediate_size=W,
            n_routed_experts=E,
            num_experts_per_tok=k,
            n_shared_experts=shared,
            n_group=groups,
            topk_group=groups_used,
            routed_scaling_factor=scale,
            norm_topk_prob=True,
            experts_implementation="eager",
        )
    )

    def select(logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = (logits.sigmoid() + bias).view(-1, groups, E // groups)
        merit = scores.topk(2).values.sum(2)
        last_in, first_out = merit.topk(groups_used + 1).values[:, -2:].T
        return scores.masked_fill((merit < last_in[:, None])[..., None], -np.inf).flatten(1), last_in - first_out > MIN_MARGIN

    model.write(dense, T, block, state, block.gate, select)


def gptoss(
    folder: Path, rng: np.random.Generator, T: int, H: int, W: int, E: int, k: int, blocks: int, layer: int, split_after: int = 0
) -> None:
    model = Model(folder, rng, "gpt-oss", blocks, H, W, E, k, split_after)
    model.keys(feed_forward_length=W)

    def state(n: int) -> Tensors:
        gate, up, down = model.ffn(n, "_exps", W, ["MXFP4"] * 3, (E,), gain=4)  # large enough to reach the clamp at 7
        biases = [model.bias(n, f"ffn_{part}_exps", (E, W), 1) for part in ("gate", "up")]
        return {
            "router.weight": model.router(n),
            "router.bias": model.bias(n, "ffn_gate_inp", (E,), 0.4),
            "experts.gate_up_proj": torch.stack([gate.mT, up.mT], -1).flatten(-2),
            "experts.gate_up_proj_bias": torch.stack(biases, -1).flatten(-2),
            "experts.down_proj": down.mT,
            "experts.down_proj_bias": model.bias(n, "ffn_down_exps", (E, H), 3),
        }

    states = [state(n) for n in range(blocks)]
    block = gpt_oss.GptOssMLP(
        gpt_oss.GptOssConfig(hidden_size=H, intermediate_size=W, num_local_experts=E, num_experts_per_tok=k, experts_implementation="eager")
    )
    model.write(layer, T, block, states[layer], block.router, lambda logits: (logits, True))


if __name__ == "__main__":
    out, rng = Path(sys.argv[1]), np.random.default_rng(2)
    qwen3moe(out / "gguf_qwen3_moe_q4_k", rng, T=19, H=256, W=256, E=6, k=2)
    ernie4_5_moe(out / "gguf_ernie4_5_moe_q8_0", rng, T=21, H=96, W=64, E=16, k=6, shared=2, dense=1)
    deepseek2(
        out / "gguf_deepseek_v3_q4_k",
        rng,
        T=23,
        H=256,
        W=32,
        E=32,
        k=4,
        groups=8,
        groups_used=3,
        scale=2.5,
        shared=1,
        dense=1,
        kinds=("Q4_K", "Q4_K", "Q5_0"),
        split_after=6,
    )
    gptoss(out / "gguf_gpt_oss_mxfp4", rng, T=17, H=96, W=64, E=16, k=4, blocks=2, layer=1)
