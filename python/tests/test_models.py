"""Whole models, with experts_implementation="moe" and accelerated."""

import copy
import io

import pytest
import tiny
import torch
from tiny import assert_close, assert_fell_back, assert_on_engine, run
from transformers import AutoModelForCausalLM

import moe_torch


@pytest.mark.parametrize("folder", ["qwen3_moe", "gpt_oss", "mixtral", "granitemoeshared"])
def test_generates_the_same_text(pair, device, folder):
    ours, theirs = pair(folder)
    options = dict(max_new_tokens=4, do_sample=False)
    with torch.inference_mode():
        assert torch.equal(ours.generate(tiny.tokens(device=device), **options), theirs.generate(tiny.tokens(device=device), **options))
    assert_close(run(ours), run(theirs))
    assert_on_engine(ours, device)


@pytest.mark.parametrize("folder", ["llama4", "longcat_flash", "ernie4_5_vl_moe", "gemma4"])
def test_whole_blocks_of_other_forms(device, folder):
    ours, theirs = moe_torch.accelerate(tiny.build(folder).to(device)), tiny.build(folder).to(device)
    assert_close(run(ours), run(theirs))
    assert_on_engine(ours, device)


def test_a_decoder_layer_that_holds_its_router(device):
    ours, theirs = moe_torch.accelerate(tiny.build("gemma4").to(device)), tiny.build("gemma4").to(device)
    run(ours)
    assert list(moe_torch.paths(ours)) == [f"model.layers.{n}" for n in range(tiny.LAYERS)]
    theirs.config.top_k_experts = 2
    assert_close(run(moe_torch.accelerate(ours, top_k=2)), run(theirs))
    run(moe_torch.accelerate(ours))
    ours.config.top_k_experts = 2  # which its router reads in each call
    assert_close(run(ours), run(theirs))
    assert_on_engine(ours, device)
    for model in (ours, theirs):
        model.model.layers[1].pre_feedforward_layernorm_2.register_forward_hook(lambda _, __, y: y.flip(-1))
    assert_close(run(ours), run(theirs))
    assert_fell_back(ours, "hook")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(pair, device, dtype):
    ours, theirs = (model.to(dtype).model.layers[1].mlp for model in pair())
    x = torch.randn(1, 64, tiny.HIDDEN, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    with torch.no_grad():
        got, want = ours(x), theirs.float()(x.float())
    assert got.dtype == dtype
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 1e-2
    assert_on_engine(ours, device)


def test_float64_falls_back(pair):
    ours, theirs = pair()
    assert_close(run(ours.double()), run(theirs.double()))
    assert_fell_back(ours, "float64")


def test_an_unknown_activation_falls_back(pair):
    ours, theirs = pair(hidden_act="mish")
    assert_close(run(ours), run(theirs))
    assert_fell_back(ours, "")
    assert not any("cpu/" in path for path in moe_torch.paths(ours).values())


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh", "relu", "relu2"])
def test_the_probe_tells_activations_apart(name):
    ours, theirs = tiny.build(implementation="moe", hidden_act=name), tiny.build(hidden_act=name)
    assert_close(run(ours), run(theirs), 1e-5)
    assert_on_engine(ours)


def test_ids_past_the_last_expert_are_skipped(device):
    ours, theirs = (tiny.build(implementation=name).to(device).model.layers[0].mlp.experts for name in ("moe", "eager"))
    x, weights = torch.randn(2, tiny.HIDDEN, device=device), torch.rand(2, 2, device=device)
    ids = torch.tensor([[3, 16], [16, 0]], device=device)
    with torch.no_grad():
        assert_close(ours(x, ids, weights), theirs(x, ids.clamp(max=15), weights * (ids < 16)))
        assert ours(x[:0], ids[:0], weights[:0]).shape == (0, tiny.HIDDEN)


def test_bad_arguments_are_exceptions():
    experts = tiny.build(implementation="moe").model.layers[0].mlp.experts
    x, ids, weights = torch.randn(2, tiny.HIDDEN), torch.tensor([[3], [-7]]), torch.ones(2, 1)
    with torch.no_grad():
        with pytest.raises(moe_torch.EngineError, match="-7"):
            experts(x, ids, weights)
        with pytest.raises(ValueError, match="the input is"):
            experts(x[:, :60], ids, weights)
        with pytest.raises(ValueError, match="expert ids"):
            experts(x, ids[:1], weights)
        assert experts(x, ids.abs(), weights).isfinite().all()


@pytest.mark.parametrize("folder", ["qwen3_moe", "gpt_oss", "gemma4"])
def test_saves_copies_and_pickles(pair, device, folder, tmp_path):
    ours, theirs = pair(folder)
    want = run(theirs)
    run(ours)
    ours.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe").to(device)
    file = io.BytesIO()
    torch.save(ours, file)
    copies = [loaded, copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    with torch.no_grad():
        for p in ours.parameters():
            p.zero_()
    for model in copies:
        assert_close(run(model), want)
        assert_on_engine(model, device)


@pytest.mark.parametrize("folder", ["qwen3_moe", "gpt_oss", "gemma4"])
def test_compiles_into_one_graph(pair, device, folder):
    torch.compiler.reset()
    ours, theirs = pair(folder, num_hidden_layers=2)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for _ in range(2):
        assert_close(run(compiled), run(theirs))
        for model in (ours, theirs):
            for p in model.model.layers[1].parameters():
                p.data.mul_(-1.5)
    assert_on_engine(ours, device)
    assert len(graphs) == 1 and graphs[0].code.count("torch.ops.moe.forward") == 2


def test_compiles_with_inductor_for_any_length(pair, device):
    torch.compiler.reset()
    ours, theirs = (model.model.layers[0].mlp for model in pair("deepseek_v3", first_k_dense_replace=0, num_hidden_layers=1))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    with torch.no_grad():
        for length in (5, 9):
            x = torch.randn(1, length, tiny.HIDDEN, device=device)
            assert_close(compiled(x), theirs(x))
    assert_on_engine(ours, device)


def test_paths_names_another_implementation():
    model = tiny.build()
    assert_fell_back(model, "'eager'")
    model.set_experts_implementation("moe")
    assert set(moe_torch.paths(model).values()) == {"not run yet"}


def test_accelerate_refuses_a_model_without_experts():
    with pytest.raises(ValueError, match="Linear is not"):
        moe_torch.accelerate(torch.nn.Linear(2, 2))
