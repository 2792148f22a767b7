"""Write quantized safetensors fixtures. Expected values come from transformers, on the decoded weights.

    make_quantized.py OUT_DIR TABLE... [--seed N]

A row of the table is a Fixture, the name of an encoder below, and its options. An encoder takes float32 views of the
block's tensors, overwrites those that it quantizes with their decoded values, and returns the tensors to store.
"""

from __future__ import annotations

import importlib
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from make_fixtures import Fixture, Tensors, arguments, draw, read_tables, stored_views, write_folder
from torch import Tensor

FP8_MAX = 448.0
PROJECTION = re.compile(r"(_proj|\.w[123])(\.weight)?$")


def projections(views: Tensors) -> Tensors:
    return {name: view for name, view in views.items() if PROJECTION.search(name)}


def fp8(fixture: Fixture, views: Tensors) -> Tensors:
    """Block scales, as DeepSeek and Qwen publish them. transformers decodes those whose blocks are all whole."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    height, width = fixture.config["quantization_config"]["weight_block_size"]
    stored: Tensors = {}
    for name, view in projections(views).items():
        *stack, rows, cols = view.shape
        # Unequal headroom makes neighbouring scales differ clearly.
        scales = 1.0 + 3.0 * torch.rand(*stack, math.ceil(rows / height), math.ceil(cols / width))
        scales *= view.abs().max() / FP8_MAX
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :cols]
        codes = (view / spread).to(torch.float8_e4m3fn)
        view.copy_(codes.float() * spread if rows % height or cols % width else Fp8Dequantize(None)._dequantize_one(codes, scales))
        stored |= {name: codes, f"{name}_scale_inv": scales}
    return views | stored


def mxfp4(fixture: Fixture, views: Tensors) -> Tensors:
    """Random codes in gpt-oss's form, which transformers decodes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name, view in projections(views).items():
        experts, inputs, outputs = views.pop(name).shape
        grid, exponent = (experts, outputs, inputs // 32), 123 if "gate_up" in name else 118
        blocks = torch.randint(0, 256, (*grid, 16), dtype=torch.uint8)
        scales = torch.randint(exponent, exponent + 3, grid, dtype=torch.uint8)
        view.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        views |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return views


def compressed_tensors(fixture: Fixture, views: Tensors, **options: Any) -> Tensors:
    """That library's compressors name, pack and decode the tensors, and it writes the config's entry."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = ct.QuantizationArgs(type="float", **options)
    scheme, fp4 = ct.QuantizationScheme(targets=["Linear"], weights=args), args.num_bits == 4
    form = "nvfp4-pack-quantized" if fp4 else "float-quantized"
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, format=form, quantization_status="compressed")
    fixture.config["quantization_config"] = json.loads(json.dumps(config.model_dump(), default=str))
    for name, view in projections(views).items():
        rows, cols = views.pop(name).shape
        height, width = args.block_structure or (1, args.group_size if fp4 else cols)
        blocks = view.reshape(rows // height, height, cols // width, width)
        overall = generate_gparam(view.min(), view.max()) if fp4 else None
        scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale=overall)
        state = {"weight": view.clone(), "weight_scale": scale} | ({"weight_global_scale": overall} if fp4 else {})
        stored = BaseCompressor.get_value_from_registry(form).compress(state, scheme)
        # Its own decompress would round NVFP4 to bfloat16.
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, cols, torch.float32) if fp4 else stored["weight"]
        view.copy_(ct.dequantize(codes, stored["weight_scale"].float(), args=args, global_scale=overall, dtype=torch.float32))
        views |= {name.removesuffix("weight") + key: tensor for key, tensor in stored.items()}
    return views


def modelopt(fixture: Fixture, views: Tensors, quant_algo: str) -> Tensors:
    """ModelOpt quantizes, names and decodes the tensors. Its exporter packs input-major stacks between two transpositions."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from modelopt.torch.quantization.utils import quantizer_attr_names

    fixture.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": quant_algo}
    for name, view in projections(views).items():
        module, parameter = name.rsplit(".", 1)
        names, stacked = quantizer_attr_names(parameter), view.ndim == 3
        stored = {names.input_scale: torch.tensor(0.01)}
        if quant_algo == "FP8":
            packed, scale = FP8QTensor.quantize(view.clone())
            view.copy_(packed.dequantize(torch.float32, scale=scale))
            stored |= {parameter: packed._quantized_data, names.weight_scale: scale}
        else:
            matrices = view.mT if stacked else view
            packed, scale, overall = NVFP4QTensor.quantize(matrices.contiguous().clone(), 16)
            matrices.copy_(packed.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}))
            codes, scale = (packed._quantized_data.mT, scale.mT) if stacked else (packed._quantized_data, scale)
            stored |= {parameter: codes, names.weight_scale: scale, names.weight_scale_2: overall}
        views |= {f"{module}.{key}": tensor for key, tensor in stored.items()}
    return views


def mlx(fixture: Fixture, views: Tensors, group_size: int, bits: int) -> Tensors:
    """mlx-lm quantizes its own model of the family, which gives the tensors' names and the config's entries."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.utils import quantize_model

    def to_torch(array: Any) -> Tensor:
        if array.dtype == mx.uint32:
            return torch.from_numpy(np.array(array))
        return torch.from_numpy(np.array(array.astype(mx.float32))).to(getattr(torch, str(array.dtype).rpartition(".")[2]))

    family = importlib.import_module(f"mlx_lm.models.{fixture.family}")
    model = family.Model(family.ModelArgs.from_dict(fixture.config))
    model.load_weights([(name, mx.array(view.float().numpy()).astype(getattr(mx, fixture.dtype))) for name, view in views.items()], False)
    model, config = quantize_model(model, fixture.config, group_size, bits)
    fixture.config.update(config)
    for path, module in model.named_modules():
        if f"{path}.weight" in views and "scales" in module:
            scales, biases = module.scales.astype(mx.float32), module.biases.astype(mx.float32)
            views[f"{path}.weight"].copy_(to_torch(mx.dequantize(module.weight, scales, biases, module.group_size, module.bits)))
    block = f"{fixture.root}.layers.{fixture.layer}.{fixture.spec.block_name}."
    return {name: to_torch(array) for name, array in tree_flatten(model.parameters()) if name.startswith(block)}


def write_fixture(row: dict[str, Any], out_dir: Path, seed: int) -> None:
    fixture = Fixture(**row["fixture"])
    stored: Tensors = {}

    def encode(state: Tensors) -> None:
        exact = [name for name in state if row["encoder"] == "mlx" or PROJECTION.search(name)]
        state.update({name: state[name].float() for name in exact})
        encoder: Any = {f.__name__: f for f in ENCODERS}[row["encoder"]]
        stored.update(encoder(fixture, stored_views(fixture, state), **row.get("options", {})))

    _, case = draw(fixture, seed, encode)
    write_folder(fixture, out_dir / fixture.name, stored, case)
    print(fixture.name)


ENCODERS = (fp8, mxfp4, compressed_tensors, modelopt, mlx)


def main() -> None:
    args = arguments(__doc__).parse_args()
    for row in read_tables(args.tables):
        write_fixture(row, args.out_dir, args.seed)


if __name__ == "__main__":
    main()
