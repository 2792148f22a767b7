"""Nothing that happens to a model after its first call goes unseen."""

import gc
import os
import signal
import subprocess
import sys
import weakref

import peft
import pytest
import tiny
import torch
from tiny import assert_close, assert_fell_back, assert_on_engine, run
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import moe_torch
from moe_torch import _operation
from moe_torch._blocks import is_accelerated
from moe_torch._engine import Device

FOLDERS = ["qwen3_moe", "gpt_oss"]  # the second has biases, which the engine copies, and input-major weights


def moe_parameters(model):
    return [p for name, p in model.named_parameters() if ".mlp." in name]


@pytest.mark.parametrize("folder", FOLDERS)
def test_training_gets_gradients_and_its_steps_are_seen(pair, device, folder):
    ours, theirs = pair(folder)
    before = run(ours)
    for model in (ours, theirs):
        tokens = tiny.tokens(device=device)
        model(tokens, labels=tokens).loss.backward()
    assert_fell_back(ours, "autograd")
    for got, want in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad)
    for model in (ours, theirs):
        torch.optim.SGD(model.parameters(), lr=0.5, fused=True).step()
    assert_close(run(ours), run(theirs))
    assert not torch.allclose(run(ours), before, atol=1e-2)
    assert_on_engine(ours, device)


def test_checkpointed_training_of_a_layer_that_holds_its_router():
    models = moe_torch.accelerate(tiny.build("gemma4")), tiny.build("gemma4")
    for model in models:
        model.gradient_checkpointing_enable()
        model.train()(tiny.tokens(), labels=tiny.tokens()).loss.backward()
    for got, want in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(got.grad, want.grad)


def test_frozen_experts_pass_gradients_on(pair, device):
    blocks = [model.requires_grad_(False).model.layers[0].mlp for model in pair()]
    x = torch.randn(1, 5, tiny.HIDDEN, device=device, requires_grad=True)
    assert_close(*(torch.autograd.grad(block(x).square().sum(), x)[0] for block in blocks))
    assert_close(*(torch.func.jvp(block, (x.detach(),), (x.detach(),))[1] for block in blocks))


def write_through_data(model):
    for p in moe_parameters(model):
        p.data.mul_(-1.5)


def replace_data(model):
    for p in moe_parameters(model):
        p.data = p.data.flip(-1).contiguous()


def load_state(model, **options):
    model.load_state_dict({name: t.flip(-1).contiguous() for name, t in model.state_dict().items()}, **options)


def round_trip(model):
    model.bfloat16().float()


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("change", [write_through_data, replace_data, load_state, lambda m: load_state(m, assign=True), round_trip])
def test_changed_weights_are_seen(pair, device, folder, change):
    ours, theirs = pair(folder)
    for _ in range(2):
        before = run(ours)
    change(ours)
    change(theirs)
    assert_close(run(ours), run(theirs))
    assert not torch.allclose(run(ours), before, atol=1e-4)
    assert_on_engine(ours, device)


@pytest.mark.parametrize("folder", [*FOLDERS, "qwen2_moe", "deepseek_v3"])  # with a shared expert's gate, and a correction bias
@pytest.mark.parametrize("held", [False, True])
def test_a_write_in_the_middle_of_a_pass_is_seen(pair, device, folder, held):
    ours, theirs = pair(folder)
    for name in ours.model.layers[2].mlp.state_dict():
        hooks = []
        for model in (ours, theirs):
            tensor = model.model.layers[2].mlp.state_dict(keep_vars=True)[name]
            view = tensor.data[..., :] if held else None

            def write(*_, tensor=tensor, view=view):
                (view if held else tensor.data).mul_(-1.5)

            before = [run(model) for _ in range(2)][-1]
            hooks.append(model.model.layers[2].register_forward_pre_hook(write))
        got = run(ours)
        assert_close(got, run(theirs))
        assert not torch.allclose(got, before, atol=1e-4), name
        assert_on_engine(ours, device)
        for hook in hooks:
            hook.remove()


class Observer(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen += (operation,)
        return operation(*args, **kwargs or {})


def test_a_repeated_call_takes_the_shortcut_but_not_past_an_observer(pair, device, monkeypatch):
    ours, theirs = (model.model.layers[0].mlp for model in pair())
    x, slow, forward = torch.randn(1, 5, tiny.HIDDEN, device=device), [], _operation.forward
    with torch.no_grad():
        ours(x)
        monkeypatch.setattr(_operation, "forward", lambda *arguments: slow.append(1) or forward(*arguments))
        for given in (x, x[:, :2], x[:, :0], x[:, 1:2]):
            assert torch.allclose(ours(given), theirs(given), atol=1e-3)
        assert not slow
        with Observer() as observer:
            ours(x)
        assert torch.ops.moe.forward.default in observer.seen
    assert ours(x).requires_grad
    ours.requires_grad_(False)(x)
    assert ours(x.clone().requires_grad_()).requires_grad
    ours(x)
    assert ours.experts.requires_grad_() and ours(x).requires_grad


def test_a_move_between_devices_is_seen(pair, device):
    ours, theirs = pair()
    for place in (device, "cpu", device):
        assert_close(run(ours.to(place)), run(theirs))
        assert_on_engine(ours, place)


def test_changed_settings_and_parts_are_seen(pair):
    ours, theirs = pair()
    run(ours)
    for model in (ours, theirs):
        first, second, third = (layer.mlp for layer in model.model.layers[:3])
        first.gate.top_k = 1
        second.experts.act_fn = torch.nn.Tanh()
        third.gate.forward = lambda x, gate=third.gate: type(gate).forward(gate, -x)
    assert_close(run(ours), run(theirs))


def test_weights_that_are_not_dense_fall_back_until_they_are(pair, device):
    ours, theirs = pair()
    run(ours)
    down = ours.model.layers[0].mlp.experts.down_proj
    down.data = down.data.repeat(1, 1, 2)[..., :32]
    assert_close(run(ours), run(theirs))
    assert_fell_back(ours, "not dense")
    down.data = down.data.contiguous()
    assert_close(run(ours), run(theirs))
    assert_on_engine(ours, device)


@pytest.mark.parametrize(
    "targets", [dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"]), dict(target_modules=["shared_expert_gate"])]
)
def test_adapters_are_seen(pair, device, targets):
    models = []
    for model in pair("qwen2_moe"):
        before = run(model)
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": [], **targets})).eval())
    ours, theirs = models
    assert_close(run(ours), run(theirs))
    assert not torch.allclose(run(ours), before, atol=1e-3)
    if any(map(is_accelerated, ours.modules())):
        assert_fell_back(ours, "has an adapter that is not merged")
    with ours.disable_adapter():
        assert_close(run(ours), before)
    merged = ours.merge_and_unload()
    assert_close(run(merged), run(theirs))
    assert_on_engine(merged, device)


def test_router_logits_are_given(pair, device):
    ours, theirs = pair()
    with torch.no_grad():
        got, want = (model(tiny.tokens(device=device), output_router_logits=True).router_logits for model in (ours, theirs))
    assert_close(torch.stack(got), torch.stack(want))
    run(ours, output_hidden_states=True)  # transformers' hooks are now there for good, but idle
    assert_on_engine(ours, device)


def test_a_hook_on_a_part_is_called(pair, device):
    ours, theirs = pair()
    run(ours)
    hooks = [model.model.layers[1].mlp.experts.register_forward_hook(lambda _, __, y: 3 * y) for model in (ours, theirs)]
    assert_close(run(ours), run(theirs))
    hooks[0].remove()
    run(ours)
    assert_on_engine(ours, device)


def test_a_hook_on_every_module_is_called(pair):
    ours, theirs = pair()
    run(ours)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, _, y: 3 * y if "SiLU" in type(module).__name__ else None):
        assert_close(run(ours), run(theirs))


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_device_map_with_layers_on_disk(accelerated, device, tmp_path):
    theirs = tiny.build()
    theirs.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], device)
    places |= {f"model.layers.{n}": "disk" if n % 2 else device for n in range(tiny.LAYERS)}
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk", experts_implementation="moe")
    if accelerated:
        moe_torch.accelerate(ours)
    for _ in range(2):
        assert_close(run(ours), run(theirs))
    assert next(iter(moe_torch.paths(ours).values())).startswith(device + "/")


def test_training_mode_keeps_the_routers_noise():
    ours, theirs = moe_torch.accelerate(tiny.build("mixtral", router_jitter_noise=0.3)), tiny.build("mixtral", router_jitter_noise=0.3)
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        results.append(run(model.train()))
    assert_close(*results)
    assert_fell_back(ours, "training mode")


def test_deleting_a_model_frees_it_without_the_collector(pair):
    gc.collect()
    ours, _ = pair()
    run(ours)
    weights = weakref.ref(ours.model.layers[0].mlp.experts.down_proj.untyped_storage())
    assert len(Device._open) > 0
    gc.disable()
    try:
        del ours
        assert weights() is None and len(Device._open) == 0
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error():
    experts = tiny.build(implementation="moe").model.layers[0].mlp.experts.requires_grad_(False)
    arguments = torch.randn(2, tiny.HIDDEN), torch.tensor([[3], [7]]), torch.ones(2, 1)
    want = experts(*arguments)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            experts(*arguments)
        except moe_torch.EngineError as error:
            del experts
            status = 0 if "forked" in str(error) else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(experts(*arguments), want)


def test_ctrl_c_interrupts_and_leaves_the_model_usable():
    model = moe_torch.accelerate(tiny.build())
    want = run(model)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt), subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -INT {os.getpid()}"]):
            while True:
                run(model)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert torch.equal(run(model), want)


def test_importing_does_not_load_the_engine():
    script = "import moe_torch; assert 'libmoe' not in open('/proc/self/maps').read()"
    subprocess.run([sys.executable, "-c", script], check=True)
