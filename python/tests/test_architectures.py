"""The census: one MoE block of every architecture, against transformers' eager code in float32. `pytest -s` prints the counts."""

import functools

import pytest
import tiny
import torch

import moe_torch

# What runs on the engine with experts_implementation="moe" alone, and as whole blocks, in the newest transformers.
LEAST = {"experts": 65, "blocks": 65}


@torch.no_grad()
def evaluate(folder, block):
    x = torch.randn(1, 48, tiny.HIDDEN, generator=torch.Generator().manual_seed(1)) * 2.5
    if hasattr(block, "self_attn"):  # the router and the experts hang on the decoder layer itself
        if folder in ("gemma4", "diffusion_gemma"):
            return block(x, position_embeddings=None)
        generator = torch.Generator().manual_seed(2)
        weights, ids = torch.rand(48, 16, generator=generator).topk(3)
        return block.experts(x[0], ids, weights)
    extras = {
        "ernie4_5_vl_moe": [(torch.arange(48) % 3)[None]],
        "deepseek_v4": [(torch.arange(48) * 37 % tiny.VOCABULARY)[None]],
        "vitpose_backbone": [torch.tensor([3])],
    }
    y = block(x, *extras.get(folder, []))
    return y[0] if isinstance(y, tuple) else y


@functools.cache
def census(folder):
    """Checks an architecture both ways, and returns the paths that its last block took."""
    model = tiny.build(folder)
    found = tiny.blocks(model)
    chosen = {name: found[name] for name in (min(found), max(found))}
    for block in chosen.values():
        if hasattr(block, "self_attn"):
            block.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    want = {name: evaluate(folder, block) for name, block in chosen.items()}

    def check():
        for name, block in chosen.items():
            tiny.assert_close(evaluate(folder, block), want[name])
        return {key: path for key, path in moe_torch.paths(model).items() if key.startswith(max(found))}

    model.set_experts_implementation("moe")
    experts = check()
    try:
        moe_torch.accelerate(model)
    except ValueError:
        assert not experts
    return {"experts": experts, "blocks": {key: path for key, path in check().items() if not key.endswith(".experts")}}


@pytest.mark.parametrize("folder", tiny.architectures())
def test_matches_eager_code(folder):
    for paths in census(folder).values():
        assert all(path.startswith(("cpu/", "transformers: ")) for path in paths.values()), paths


@pytest.mark.parametrize("way", LEAST)
def test_most_run_on_the_engine(way):
    results = {folder: list(census(folder)[way].values()) for folder in tiny.architectures()}
    others = {folder: paths for folder, paths in results.items() if not paths or not all(path.startswith("cpu/") for path in paths)}
    print(f"\n{way}: {len(results) - len(others)} of {len(results)} on the engine", *others.items(), sep="\n  ")
    # An older transformers has fewer architectures, and must have the same share.
    assert len(results) - len(others) >= LEAST[way] * min(len(results), 80) / 80, others
