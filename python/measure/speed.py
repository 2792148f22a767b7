"""Times whole models in bf16 on the engine, beside transformers' own experts in the same run.

python python/measure/speed.py qwen3 ernie longcat q4_k      # random weights, on a GPU
python python/measure/speed.py --device cpu --tokens 256 FOLDER_OR_REPOSITORY

Each time is the least of several. Decoding is one sequence that follows a prompt of 16 tokens, and compiled.py has the two ways
to compile it. q4_k gives the GPU memory in which Qwen3-30B-A3B generates with Q4_K experts, whole and offloaded.

On a GPU each way of each model has its own process. They all compile at once, with the memory of one layer. Then each in turn
gets its real weights, and is timed.
"""

import argparse
import contextlib
import dataclasses
import fcntl
import functools
import gc
import itertools
import math
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import random_models
import torch
from compiled import COMPILERS, ByLayer, Step, Whole
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel, StaticCache

import moe_torch

OURS = ("moe", "accelerate")
DECODE_PROMPT = 16


@dataclasses.dataclass
class Times:
    """Milliseconds, but for the microseconds of `host`. What was not measured is infinite."""

    prefill: float = math.inf
    decode: float = math.inf
    first_decode: float = math.inf  # at lengths that are new to the process, for each of which attention may plan its work
    compiled: float = math.inf
    host: float = math.inf


def least_ms(calls: list[Callable[[], object]], repeats: int) -> list[float]:
    """Makes the calls in turn, and returns the least time of each. The first round only warms up."""

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    rounds = [[timed(call) for call in calls] for _ in range(repeats + 1)]
    return [min(times) for times in zip(*rounds[1:], strict=True)]


def host_us(model: PreTrainedModel) -> float:
    """The host's time in the call of an accelerated block with one token: the mean over a pass through all of them."""
    blocks = [model.get_submodule(name) for name in moe_torch.paths(model)]
    x = torch.randn(1, 1, model.config.hidden_size, dtype=torch.bfloat16, device=model.device)
    times = []
    for _ in range(20):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for block in blocks:
            block(x)
        times.append(time.perf_counter() - start)
    return 1e6 * min(times) / len(blocks)


class Contender:
    """A model that runs its experts in one way."""

    def __init__(self, model: PreTrainedModel, way: str, options: argparse.Namespace) -> None:
        self.model, self.way, self.options = model, way, options
        self.tokens = torch.randint(1000, (1, options.tokens), generator=torch.Generator().manual_seed(0))
        self.compiled: Whole | ByLayer | None = None
        if way == "accelerate":
            moe_torch.accelerate(model)
        elif moe_torch.paths(model):
            model.set_experts_implementation(way)

    def start(self, cache: DynamicCache | StaticCache) -> torch.Tensor:
        """Runs a short prompt, and returns the next token."""
        self.tokens = self.tokens.to(self.model.device)
        self.model(self.tokens[:, :DECODE_PROMPT], past_key_values=cache, use_cache=True)
        return self.tokens[0, DECODE_PROMPT].view(1, 1).clone()

    def decoder(self, step: Step) -> Callable[[], torch.Tensor]:
        """Returns a function that decodes another token in each call."""
        tokens = itertools.cycle([token.view(1, 1).clone() for token in self.tokens[0, :64]])
        return lambda: step(next(tokens))

    def eager_decoder(self) -> Callable[[], torch.Tensor]:
        cache = DynamicCache(config=self.model.config)
        self.start(cache)
        return self.decoder(lambda token: self.model(token, past_key_values=cache, use_cache=True)[0])

    def prefill(self) -> None:
        self.model(self.tokens, use_cache=False, **({"logits_to_keep": 1} if self.model.can_generate() else {}))

    def check_paths(self) -> None:
        paths = set(moe_torch.paths(self.model).values())
        assert self.way not in OURS or all(path.startswith(self.options.device) for path in paths), paths

    def time(self) -> Times:
        model, times = self.model, Times()
        (times.first_decode,) = least_ms([self.eager_decoder()], 10)
        (times.decode,) = least_ms([self.eager_decoder()], 10)
        if self.way != "batched_mm":  # which copies an expert for each slot, and has no room for a long prompt
            (times.prefill,) = least_ms([self.prefill], self.options.repeats)
        if self.way == "accelerate" and model.device.type == "cuda":
            times.host = host_us(model)
        if self.compiled is not None:
            self.compiled.cache.reset()
            with torch.compiler.set_stance("fail_on_recompile"):
                decode = self.decoder(self.compiled.record(self.start(self.compiled.cache)))
                (times.compiled,) = least_ms([decode], 30)
                assert decode().isfinite().all()
        self.check_paths()
        return times


contender: Contender  # of this process


@contextlib.contextmanager
def locked(path: Path | None, mode: int) -> Iterator[None]:
    """Holds the lock of a file, if there is one."""
    with path.open() if path else contextlib.nullcontext() as file:
        if file:
            fcntl.flock(file, mode)
        yield


def prepare(name: str, way: str, options: argparse.Namespace) -> None:
    global contender
    torch.set_grad_enabled(False)
    contender = Contender(random_models.hollow(name, options.layers), way, options)
    with locked(options.lock, fcntl.LOCK_SH):
        start = time.perf_counter()
        random_models.fill(contender.model, options.device, share_layers=True)
        cache = StaticCache(contender.model.config, max_cache_len=256)
        token = contender.start(cache)
        if options.compile != "no" and way != "eager":  # the eager code loops over ids on the host, so no graph can hold it
            contender.compiled = COMPILERS[options.compile](contender.model, cache)
            contender.compiled.step(token)
        release()
    print(f"{name} {way}: ready in {time.perf_counter() - start:.0f} s", flush=True)


def release() -> None:
    random_models.fill(contender.model, "meta")
    torch.cuda.empty_cache()


def time_prepared() -> Times:
    try:
        random_models.fill(contender.model, contender.options.device)
        return contender.time()
    finally:
        release()


def used_mebibytes() -> int:
    listed = subprocess.check_output(["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"], text=True)
    return next(int(line.split(",")[1]) for line in listed.splitlines() if line.startswith(f"{os.getpid()},"))


def memory(budget: int | None, options: argparse.Namespace) -> None:
    """Prints the GPU memory of this whole process after it has generated. PyTorch and the engine keep what they have taken."""
    with tempfile.TemporaryDirectory() as folder:
        random_models.write_qwen3_q4_k(Path(folder, "model.gguf"), options.layers)
        with locked(options.lock, fcntl.LOCK_SH):
            start = time.perf_counter()
            model = moe_torch.from_pretrained(Path(folder, "model.gguf"), device_map="cuda", experts_memory=budget)
            seconds = time.perf_counter() - start
            model.generate(torch.randint(1000, (1, 256), device="cuda"), min_new_tokens=8, max_new_tokens=8)
            mebibytes, paths = used_mebibytes(), sorted(set(moe_torch.paths(model).values()))
            del model
            gc.collect()
            torch.cuda.empty_cache()
    print(f"q4_k experts_memory={budget}: {mebibytes * 2**20 / 1e9:.1f} GB, loaded in {seconds:.0f} s, {paths}", flush=True)


def report(name: str, all_times: dict[str, Times]) -> None:
    theirs = [times for way, times in all_times.items() if way not in OURS]
    for way, times in all_times.items():
        cells = []
        for key, value in vars(times).items():
            if value < math.inf:
                best = min((getattr(other, key) for other in theirs), default=math.inf)
                gain = f" ({best / value:.2f}x)" if way in OURS and best < math.inf else ""
                cells.append(f"{key} {value:.2f} {'us' if key == 'host' else 'ms'}{gain}")
        print(f"{name} {way:10}  {'  '.join(cells)}", flush=True)


def on_gpu(options: argparse.Namespace) -> None:
    spawn = multiprocessing.get_context("spawn")
    workers: dict[str, dict[str, ProcessPoolExecutor]] = {}
    pending = []
    for name in options.models:
        if name == "q4_k":
            pools = {budget: ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) for budget in (None, 7 * 10**9)}
            pending += [pool.submit(memory, budget, options) for budget, pool in pools.items()]
            continue
        has_interface = moe_torch.paths(random_models.hollow(name, 2))
        ways = ["grouped_mm", "batched_mm", "accelerate"] if has_interface else ["eager", "accelerate"]
        workers[name] = {way: ProcessPoolExecutor(1, spawn) for way in ways if way not in options.without}
        pending += [worker.submit(prepare, name, way, options) for way, worker in workers[name].items()]
    for future in pending:
        future.result()
    with locked(options.lock, fcntl.LOCK_EX):
        start = time.perf_counter()
        for name, by_way in workers.items():
            report(name, {way: worker.submit(time_prepared).result() for way, worker in by_way.items()})
        print(f"the timings took {time.perf_counter() - start:.0f} s")


@torch.no_grad()
def on_cpu(options: argparse.Namespace) -> None:
    for name in options.models:
        load = functools.partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.bfloat16)
        contenders = [Contender(load(), way, options) for way in ("grouped_mm", "eager", *OURS)]
        # The ways take turns, since the speed of a shared machine drifts.
        prefills = least_ms([c.prefill for c in contenders], options.repeats)
        decodes = least_ms([c.eager_decoder() for c in contenders], 20)
        for c in contenders:
            c.check_paths()
        report(name, {c.way: Times(*times) for c, *times in zip(contenders, prefills, decodes, strict=True)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tokens", type=int, default=4096, help="of the prefill")
    parser.add_argument("--repeats", type=int, default=3, help="of the prefill")
    parser.add_argument("--layers", type=int, help="in place of each random model's own number")
    parser.add_argument("--compile", default="by-layer", choices=[*COMPILERS, "no"])
    parser.add_argument("--without", action="append", default=[], metavar="WAY", help="leaves out a way on a GPU, such as batched_mm")
    parser.add_argument("--lock", type=Path, help="a file to lock while the GPU is in use: exclusively for the timings")
    arguments = parser.parse_args()
    (on_gpu if arguments.device == "cuda" else on_cpu)(arguments)


if __name__ == "__main__":
    main()
