"""What only a GPU has: streams, graphs and offloading. The other tests also run on one, where there is one."""

import pytest
import tiny
import torch
from tiny import assert_close, assert_on_engine, run

import moe_torch

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"), pytest.mark.parametrize("device", ["cuda"])]


def first_blocks(models):
    return [model.requires_grad_(False).model.layers[0].mlp for model in models]


def test_work_is_queued_on_the_current_stream(pair):
    ours, theirs = first_blocks(pair())
    x = torch.zeros(1, 4, tiny.HIDDEN, device="cuda")
    ours(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        assert_close(ours(x.normal_()), theirs(x))


def test_a_graph_replays_with_other_inputs_and_never_with_a_stale_router(pair):
    ours, theirs = first_blocks(pair())
    x = torch.randn(1, 4, tiny.HIDDEN, device="cuda")
    ours(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ours(x)
    x.normal_()
    graph.replay()
    assert_close(y, theirs(x))

    for block in (ours, theirs):
        block.gate.weight.data.neg_()
    graph.replay()
    assert y.isnan().all() or torch.allclose(y, theirs(x), atol=1e-3)
    assert_close(ours(x), theirs(x))


def test_compiled_graphs_are_recorded_again_after_a_change(pair):
    torch.compiler.reset()
    ours, theirs = first_blocks(pair())
    compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(2):
            for _ in range(4):
                x = torch.randn(1, 1, tiny.HIDDEN, device="cuda")
                assert_close(compiled(x), theirs(x))
            for block in (ours, theirs):
                block.gate.weight.data.neg_()
            ours(x)  # as generate's prefill is not compiled


def test_each_of_several_graphs_checks_its_own_router(device):
    ours = moe_torch.accelerate(tiny.build().to(device)).requires_grad_(False)
    run(ours)
    x, graphs = torch.randn(1, 4, tiny.HIDDEN, device=device), []
    for layer in ours.model.layers:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            y = layer.mlp(x)
    graphs[-1].replay()
    assert y.isfinite().all()
    layer.mlp.gate.weight.data.neg_()
    graphs[-1].replay()
    assert y.isnan().all()


def test_a_write_by_a_graph_is_seen(pair):
    ours, theirs = pair()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for model in (ours, theirs):
            model.model.layers[2].mlp.gate.weight.data.neg_()
    for _ in range(3):
        assert_close(run(ours), run(theirs))
        graph.replay()


def test_a_write_by_a_graph_to_a_replaced_router_is_seen(pair):
    ours, theirs = pair()
    for _ in range(2):
        run(ours)
    routers = [model.model.layers[2].mlp.gate.weight for model in (ours, theirs)]
    for router in routers:
        router.data = router.data.flip(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for router in routers:
            router.data.neg_()
    for _ in range(3):
        assert_close(run(ours), run(theirs))
        graph.replay()


def test_routers_are_compared_once_in_each_pass(device, monkeypatch):
    model = moe_torch.accelerate(tiny.build().to(device))
    run(model)
    addresses = [p.data_ptr() for p in model.parameters()]  # which counts as a write
    run(model)
    comparisons, equal = [], torch.equal
    monkeypatch.setattr(torch, "equal", lambda *tensors: comparisons.append(1) or equal(*tensors))
    for _ in range(3):
        run(model)
    assert len(comparisons) == 3
    assert addresses == [p.data_ptr() for p in model.parameters()]


def test_experts_past_the_budget_are_offloaded(device, tmp_path):
    theirs = tiny.build(moe_intermediate_size=1024)
    theirs.save_pretrained(tmp_path)
    ours = moe_torch.from_pretrained(tmp_path, device_map=device, experts_memory=24 << 20)
    assert_close(run(ours), run(theirs), 1e-3)
    assert ours.model.layers[0].mlp.experts.runner.offloaded
    assert not any(path.startswith(("transformers", "not run")) for path in moe_torch.paths(ours).values())
    whole = moe_torch.from_pretrained(tmp_path, device_map=device, experts_memory=1 << 30)
    assert_close(run(whole), run(theirs), 1e-3)
    assert_on_engine(whole, device)
