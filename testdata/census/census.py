"""Hold `moe run` to every MoE architecture of the installed transformers, and list those that have no family yet.

    census.py MOE [ARCHITECTURE ...] [--device reference,cpu] [--switches] [--converter DIR] [--cases DIR] [--record FILE]

It exits 1 if a case gives a wrong result, or if a family refuses a case that changes no setting.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

WEIGHT_LIMIT = 1e-5
REFERENCE_LIMIT = 1e-5
SIXTEEN_BIT_LIMIT = 1e-2
# These scale the sum of the routed experts, which we do in the weights. What their experts' module is given lacks that factor.
SCALED_AFTERWARDS = {"beam", "cohere2_moe", "laguna", "minimax_m3_vl", "openai_privacy_filter", "step3p7"}


@dataclass(frozen=True)
class Outcome:
    case: str
    device: str
    verdict: str  # matches, refused or WRONG
    reason: str = ""


def same_choice(got: dict[str, Any], want: dict[str, Any]) -> Any:
    """Return for each token whether it has the wanted experts, in any order."""
    return (np.sort(got["ids"], 1) == np.sort(want["ids"], 1)).all(1)


def weight_error(got: dict[str, Any], want: dict[str, Any], architecture: str) -> float:
    weights, wanted = (np.take_along_axis(case["weights"], case["ids"].argsort(1), 1) for case in (got, want))
    if architecture in SCALED_AFTERWARDS:
        wanted = wanted * (weights.sum() / wanted.sum())
    return float(np.abs(weights - wanted).max() / max(np.abs(wanted).max(), 1))


def output_errors(got: dict[str, Any], want: dict[str, Any]) -> tuple[float, float]:
    """Return the root mean square of the rows' errors and the largest one, by the measure of docs/library.md."""
    lengths = np.linalg.norm(want["output"].astype(np.float64), axis=1)
    errors = np.linalg.norm(got["output"].astype(np.float64) - want["output"], axis=1) / np.maximum(lengths, np.median(lengths))
    return float(np.sqrt(np.mean(errors**2))), float(errors.max())


def difference(got: dict[str, Any], want: dict[str, Any], architecture: str, limit: float) -> str:
    """Return the first way in which a result misses the limits, or nothing."""
    if "ids" in want:
        if got["ids"].shape != want["ids"].shape or not same_choice(got, want).all():
            return "the ids differ"
        if not (gap := weight_error(got, want, architecture)) <= WEIGHT_LIMIT:
            return f"a weight is off by {gap:.1e}"
    whole, row = output_errors(got, want)
    return "" if whole <= limit and row <= 3 * limit else f"the output is off by {whole:.1e}, and one row by {row:.1e}"


def run_moe(moe: Path, model: Path, layer: int, device: str, case: Path) -> dict[str, Any]:
    """Return the result of `moe run`, or raise CalledProcessError."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.safetensors")
        command = [str(moe), "run", str(model), f"--layer={layer}", f"--device={device}", f"--input={case}", f"--output={result}"]
        subprocess.run(command, capture_output=True, text=True, check=True)
        return load_file(result)


def judge(moe: Path, device: str, folder: Path) -> Outcome:
    about, case = json.loads((folder / "case.json").read_text()), folder / "case.safetensors"
    try:
        got = run_moe(moe, folder, about["layer"], device, case)
    except subprocess.CalledProcessError as error:
        reason = error.stderr.strip().replace(f"{folder}/", "").replace(f"{folder}: ", "").removeprefix("moe: ")
        return Outcome(folder.name, device, "refused" if error.returncode == 1 else "WRONG", reason[:300])
    reason = difference(got, load_file(case), about["architecture"], REFERENCE_LIMIT if device == "reference" else SIXTEEN_BIT_LIMIT)
    if not reason and device == "reference" and about["layers"]:
        listed = json.loads(subprocess.check_output([str(moe), "inspect", str(folder), "--json"]))["moe_layers"]
        reason = "" if listed == about["layers"] else f"the MoE layers are {listed}, and should be {about['layers']}"
    return Outcome(folder.name, device, "WRONG" if reason else "matches", reason)


def write_cases(args: argparse.Namespace, out: Path) -> None:
    # PyTorch is imported only here, so that a machine without it can run cases that were written elsewhere.
    from architectures import classes, folders
    from cases import write_forms, write_switches
    from converted import write_gguf

    for architecture in args.architectures or folders():
        folder = out / architecture
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": classes(architecture)[0].model_type}))
        try:
            write_forms(architecture, folder)
            if args.switches:
                write_switches(architecture, folder)
            if args.converter:
                write_gguf(architecture, folder / "gguf", args.converter)
        except Exception as error:  # a new architecture may need settings of its own in architectures.py
            (folder / "error.txt").write_text(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


def report(moe: Path, devices: list[str], folder: Path) -> tuple[str, dict[str, Any]]:
    """Run an architecture's cases and print its lines. Return its state and its entry of the record."""
    # The config alone shows whether the type is a family.
    (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    answer = subprocess.run([str(moe), "inspect", str(folder)], capture_output=True, text=True, check=False).stderr
    if "unknown family" in answer:
        print(f"{folder.name}: NEW\n", end="")
        return "new", {}
    if " is not supported: " in answer:
        print(f"{folder.name}: refused: {answer.split(' is not supported: ')[1]}", end="")
        return "refused", {}
    cases = sorted(path.parent for path in folder.glob("*/case.json"))
    outcomes = [judge(moe, device, case) for device in devices for case in cases]
    faults = [o for o in outcomes if o.verdict == "WRONG" or o.verdict != "matches" and not o.case.startswith("switch")]
    error = (folder / "error.txt").read_text() if (folder / "error.txt").exists() else ""
    missed = {o.case: o for o in outcomes + faults if o.verdict != "matches"}
    state = "wrong" if faults or error else "match"
    lines = [f"{folder.name}: {len(cases) - len(missed)} of {len(cases)} cases match"]
    lines += [f"    {o.case}, on {o.device}: {o.verdict}: {o.reason}" for o in missed.values()]
    lines += [f"    writing its cases FAILED: {error}"] if error else []
    print("\n".join(lines) + "\n", end="", flush=True)
    matched = [case.name for case in cases if case.name not in missed]
    return state, {
        "architecture": folder.name,
        "model_type": json.loads((folder / "config.json").read_text())["model_type"],
        "forms": [name for name in matched if not name.startswith("switch")],
        "switches": sum(name.startswith("switch") for name in matched),
        "refused": [name.removeprefix("switch ") for name in missed],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("moe", type=lambda path: Path(path).resolve(), help="the command")
    parser.add_argument("architectures", nargs="*", help="folders of transformers/models (default: all that have an MoE block)")
    parser.add_argument("--device", default="reference,cpu", help="the devices to run on")
    parser.add_argument("--switches", action="store_true", help="also change each field of each config in turn")
    parser.add_argument("--converter", type=Path, help="a checkout of llama.cpp, whose converter then writes each model as GGUF too")
    parser.add_argument("--cases", type=Path, help="keep the cases in this folder or, if it exists, run those that it has")
    parser.add_argument("--record", type=Path, help="write what each architecture has met, from which docs/families.md is made")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        out = args.cases or Path(scratch, "cases")
        if not out.exists():
            write_cases(args, out)
        chosen = [path for path in sorted(out.iterdir()) if not args.architectures or path.name in args.architectures]
        results = dict(
            zip((path.name for path in chosen), pool.map(partial(report, args.moe, args.device.split(",")), chosen), strict=True)
        )
        versions = {json.loads(path.read_text())["transformers"] for path in out.glob("*/*/case.json")}
    counts = Counter(state for state, _ in results.values())
    print(f"Of {len(results)} architectures, {counts['match']} match, {counts['wrong']} fail and {counts['refused']} are refused.")
    print("New:", ", ".join(name for name, (state, _) in results.items() if state == "new") or "none")
    if args.record:
        rows = ",\n".join(json.dumps(entry) for state, entry in results.values() if state == "match")
        args.record.write_text(f'{{"transformers": "{", ".join(versions)}", "devices": "{args.device}", "architectures": [\n{rows}\n]}}\n')
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
