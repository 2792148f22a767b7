"""from_pretrained. Each quantized fixture of the Go tests is one MoE block, which a tiny random model completes."""

import copy
import gc
import json

import gguf
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_close, assert_on_engine, run
from transformers import AutoConfig, AutoModelForCausalLM

import moe_torch

Q8 = gguf.GGMLQuantizationType.Q8_0


def complete(fixture, folder):
    """Writes a whole checkpoint in which every MoE block is the fixture's, and returns the name of one of them."""
    settings = json.loads((fixture / "config.json").read_text())
    layer = json.loads((fixture / "case.json").read_text())["layer"]
    outer = {key: settings[key] for key in ("quantization_config", "quantization") if key in settings}
    settings = settings.get("text_config", settings)
    settings |= dict(
        vocab_size=128, pad_token_id=0, bos_token_id=1, eos_token_id=2, intermediate_size=settings.get("intermediate_size", 16)
    )
    settings |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, architectures=None)
    config = AutoConfig.for_model(**{key: value for key, value in settings.items() if key not in outer})
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | outer))

    blocks = {int(name.split(".")[2]): name for name in tiny.blocks(model)}
    stored = {name.partition(f"layers.{layer}.")[2]: t for name, t in load_file(fixture / "model.safetensors").items()}
    stored = {name: t for name, t in stored.items() if name.startswith(("mlp.", "block_sparse_moe.", "feed_forward."))}
    prefixes = tuple(f"model.layers.{n}.{next(iter(stored)).partition('.')[0]}." for n in blocks)
    tensors = {name: t for name, t in load_file(folder / "model.safetensors").items() if not name.startswith(prefixes)}
    tensors |= {f"model.layers.{n}.{name}": t.clone() for n in blocks for name, t in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    return blocks[layer]


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_moe_fp8_block",
        "qwen3_moe_fp8_stacked",
        "qwen3_moe_gptq",
        "qwen3_moe_int4",
        "qwen3_moe_mxfp8",
        "qwen3_moe_nvfp4",
        "qwen3_moe_nvfp4_packed",
        "qwen3_moe_mlx_4bit",
        "qwen2_moe_mlx_8bit",
        "mixtral_fp8_channel",
        "gpt_oss_mxfp4",
        "llama4_nvfp4",
    ],
)
def test_safetensors_formats_stay_packed(name, device, tmp_path):
    block = complete(tiny.TESTDATA / name, tmp_path)
    model = moe_torch.from_pretrained(tmp_path, dtype=torch.float32, device_map=device)
    assert not [key for key in model.state_dict() if ".experts." in key]
    case = load_file(tiny.TESTDATA / name / "case.safetensors")
    with torch.no_grad():
        y = model.get_submodule(block)(case["input"].float().reshape(1, -1, case["input"].shape[-1]).to(device))
    y = y[0] if isinstance(y, tuple) else y
    assert_close(y.reshape(case["output"].shape), case["output"], 7.5e-2)
    assert model.generate(tiny.tokens(device=device), max_new_tokens=2, min_new_tokens=2).shape == (2, 14)
    assert_on_engine(model, device)


def test_other_quantized_tensors_are_expanded(tmp_path):
    complete(tiny.TESTDATA / "mixtral_fp8_channel", tmp_path)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.0.self_attn.q_proj.weight"
    codes, scales = (tensors[name] * 1000).to(torch.float8_e4m3fn), torch.rand(len(tensors[name]), 1)
    save_file(tensors | {name: codes, f"{name}_scale": scales}, tmp_path / "model.safetensors")
    settings = json.loads((tmp_path / "config.json").read_text())
    del settings["quantization_config"]  # as ModelOpt keeps it in another file
    (tmp_path / "config.json").write_text(json.dumps(settings))
    model = moe_torch.from_pretrained(tmp_path, dtype=torch.float32)
    assert torch.equal(model.get_parameter(name), codes.float() * scales)


def write_gguf(model, path, architecture, **options):
    """Writes a model with Q8_0 experts, and gives the model those experts, expanded."""
    config = model.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **options)
    writer.add_name("tiny")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_token_list([f"token {n}" for n in range(config.vocab_size)])
    writer.add_token_scores([0.5] * config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_expert_feed_forward_length(model.get_submodule(min(tiny.blocks(model))).experts.down_proj.shape[2])
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_key_length(16)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(16)
    writer.add_expert_used_count(3)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, t in model.state_dict().items():
        if ".experts." in name:
            parts = {"down": t} if name.endswith("down_proj") else dict(zip(("gate", "up"), t.chunk(2, dim=1), strict=True))
            for part, values in parts.items():
                blocks = gguf.quantize(np.ascontiguousarray(values.numpy()), Q8)
                values.copy_(torch.from_numpy(gguf.dequantize(blocks, Q8)))
                writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", blocks, raw_dtype=Q8)
        else:
            router = f"blk.{name.split('.')[2]}.ffn_gate_inp.weight" if name.endswith(("router.weight", "gate.weight")) else None
            writer.add_tensor(router or names.get_name(name, try_suffixes=[".weight"]), t.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def qwen(tmp_path):
    """A GGUF that transformers reads, and the model that it stands for."""
    expanded = tiny.build(norm_topk_prob=True)
    write_gguf(expanded, tmp_path / "model.gguf", gguf.MODEL_ARCH.QWEN3MOE)
    return tmp_path / "model.gguf", expanded


def test_a_gguf_alone(qwen, device):
    path, expanded = qwen
    model = moe_torch.from_pretrained(path, dtype=torch.float32, device_map=device)
    assert_typically_close(model, expanded)
    assert_on_engine(model, device)
    assert_typically_close(copy.deepcopy(model), expanded)
    assert_typically_close(model.to("cpu"), expanded)
    assert_on_engine(model)


def test_the_names_of_a_gguf_are_tabled_once(qwen, monkeypatch):
    tables, make = [], gguf.get_tensor_name_map
    monkeypatch.setattr(gguf, "get_tensor_name_map", lambda *arguments: tables.append(arguments) or make(*arguments))
    moe_torch.from_pretrained(qwen[0])
    assert len(tables) == 1


def assert_typically_close(model, expanded):
    """Rounding in one layer can change a token's experts in the next, so a few rows may differ by more."""
    got, want = run(model).cpu(), run(expanded)
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 2.5e-2


def test_a_split_gguf(tmp_path):
    expanded = tiny.build(norm_topk_prob=True)
    write_gguf(expanded, tmp_path / "model.gguf", gguf.MODEL_ARCH.QWEN3MOE, split_max_tensors=20)
    assert_typically_close(moe_torch.from_pretrained(tmp_path, gguf_file="model-00002-of-00003.gguf", dtype=torch.float32), expanded)


def test_a_gguf_with_its_original_folder(tmp_path):
    expanded = tiny.build("granitemoe", intermediate_size=32)
    expanded.save_pretrained(tmp_path / "original")
    write_gguf(expanded, tmp_path / "model.gguf", gguf.MODEL_ARCH.GRANITE_MOE)
    with pytest.raises(ValueError, match="base="):
        moe_torch.from_pretrained(tmp_path / "model.gguf")
    assert_typically_close(moe_torch.from_pretrained(tmp_path / "model.gguf", base=tmp_path / "original"), expanded)

    tiny.build("granitemoe", intermediate_size=32, num_local_experts=8).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="has 8 experts"):
        moe_torch.from_pretrained(tmp_path / "model.gguf", base=tmp_path / "other")


def test_packed_experts_refuse_gradients_and_saving(qwen, tmp_path):
    model = moe_torch.from_pretrained(qwen[0])
    loss = model(tiny.tokens(), labels=tiny.tokens(), output_router_logits=True).loss
    with pytest.raises(RuntimeError, match="packed experts"):
        loss.backward()
    with pytest.raises(RuntimeError, match="packed"):
        model.save_pretrained(tmp_path / "saved")
    want = run(model)
    assert torch.equal(run(moe_torch.accelerate(model)), want)
    assert all("its experts ran on cpu/" in path for path in moe_torch.paths(model).values())


def test_packed_experts_compile(qwen, device):
    model = moe_torch.from_pretrained(qwen[0], dtype=torch.float32, device_map=device)
    assert_close(run(torch.compile(model, backend="eager", fullgraph=True)), run(model))


def test_deleting_the_model_unmaps_the_checkpoint(qwen):
    def mapped():
        with open("/proc/self/maps") as maps:
            return str(qwen[0]) in maps.read()

    model = moe_torch.from_pretrained(qwen[0])
    run(model)
    assert mapped()
    del model
    gc.collect()
    assert not mapped()


def test_float_checkpoints_are_ordinary_models(tmp_path):
    theirs = tiny.build()
    theirs.save_pretrained(tmp_path)
    ours = moe_torch.from_pretrained(tmp_path)
    assert_close(run(ours), run(theirs))
    assert_on_engine(ours)
    assert ours.state_dict().keys() == theirs.state_dict().keys()


def test_experts_past_the_host_budget_are_read_from_disk(tmp_path):
    theirs = tiny.build(moe_intermediate_size=256)
    theirs.save_pretrained(tmp_path)
    ours = moe_torch.from_pretrained(tmp_path, host_memory=4e6)
    assert ours.model.layers[0].mlp.experts.runner.offloaded
    assert_close(run(ours), run(theirs))
    assert_on_engine(ours)
    with pytest.raises(ValueError, match="host_memory is '4GB'"):
        moe_torch.from_pretrained(tmp_path, host_memory="4GB")


def test_two_banks_in_a_layer(tmp_path):
    theirs = tiny.build("ernie4_5_vl_moe")
    theirs.save_pretrained(tmp_path, save_original_format=False)
    ours = moe_torch.from_pretrained(tmp_path, experts_memory=1 << 30)
    types = torch.arange(24).reshape(2, 12) % 2
    assert_close(run(ours, moe_mm_token_type_ids=types), run(theirs, moe_mm_token_type_ids=types))
    assert_on_engine(ours)


def test_missing_tensors_and_paths_are_errors(tmp_path):
    complete(tiny.TESTDATA / "qwen3_moe_fp8_block", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: t.clone() for name, t in tensors.items() if "o_proj" not in name}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks.*o_proj"):
        moe_torch.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent.gguf"):
        moe_torch.from_pretrained(tmp_path / "absent.gguf")
