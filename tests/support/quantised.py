"""Quantised checkpoints, packed by each format's own package, each beside a twin that holds its weights as floats."""

import importlib
import importlib.util
import json
import shutil
import sys
import types
import zlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, save_model
from tests.support.families import QWEN_MOE

# With groups of 64, a rank's 3 heads of 32 end inside one, and so do the 352 inner channels.
WIDTHS = {"hidden_size": 192, "intermediate_size": 352}
EVEN_WIDTHS = {"hidden_size": 192, "intermediate_size": 320}


def _leaf_module(name):
    """These packages' own `__init__` files no longer import, but the modules that pack weights do."""
    package, *inner, _ = name.split(".")
    if package not in sys.modules:
        if not (spec := importlib.util.find_spec(package)):
            pytest.skip(f"{package} does not install here")
        for depth in range(len(inner) + 1):
            stub = sys.modules[".".join([package, *inner[:depth]])] = types.ModuleType(package)
            stub.__path__, stub.__spec__ = ["/".join([*spec.submodule_search_locations, *inner[:depth]])], spec
    return importlib.import_module(name)


def _rounded(weight, bits, group, symmetric, groups_of_inputs=None):
    """A linear module of weights on the grid, its scales and zeros as [outputs, groups], and each input's group."""
    outputs, inputs = weight.shape
    g_idx = torch.arange(inputs) // (group if group > 0 else inputs) if groups_of_inputs is None else groups_of_inputs
    shape, middle = (outputs, int(g_idx.max()) + 1), 2 ** (bits - 1)
    scales = (weight.std() * (2.5 + torch.rand(shape)) / middle).half().float()
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-middle // 2, middle // 2, shape))
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    linear.weight.data = (codes - zeros[:, g_idx]) * scales[:, g_idx]
    return linear, scales, zeros.float(), g_idx.int()


def pack_gptq(name, weight, bits, group_size, sym, desc_act=False, checkpoint_format="gptq"):
    (outputs, inputs), groups = weight.shape, None
    if desc_act:  # modules that read one input get one order, since it follows from that input's statistics
        reader = name.rsplit(".", 1)[0] + str(name.endswith(("o_proj", "down_proj")))
        groups = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(zlib.crc32(reader.encode()))) // group_size
        )
    linear, scales, zeros, g_idx = _rounded(weight, bits, group_size, sym, groups)
    packed = _leaf_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, group_size, inputs, outputs, False
    )
    packed.pack(linear, scales, zeros, g_idx)
    if checkpoint_format == "gptq_v2":  # which this package predates; no zero here is 0, so nothing carries
        packed.qzeros += sum(1 << shift for shift in range(0, 32, bits))
    return dict(packed.state_dict()), linear.weight


def pack_awq(name, weight, bits, group_size, **_):
    linear, scales, zeros, _ = _rounded(weight, bits, group_size, symmetric=False)
    packer = _leaf_module("awq.modules.linear.gemm").WQLinear_GEMM
    return dict(
        packer.from_linear(linear, bits, group_size, scales=scales.T, zeros=zeros.T).state_dict()
    ), linear.weight


def pack_compressed(name, weight, format, config_groups):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(**config_groups["0"])
    args, (outputs, inputs) = scheme.weights, weight.shape
    height, width = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
    blocks = weight.view(outputs // height, height, inputs // width, width)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    if args.strategy == "tensor":
        scale, zero = scale.view(1), zero.view(1)
    compressor = BaseCompressor.get_value_from_registry(format)
    packed = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    return packed, compressor.decompress(packed, scheme)["weight"]


def pack_fp8(name, weight, weight_block_size=None):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantiser = Fp8Quantize(
        types.SimpleNamespace(
            quantization_config=types.SimpleNamespace(weight_block_size=weight_block_size, scale_fmt=None)
        )
    )
    codes, scales = quantiser._quantize_one("weight", weight).values()
    height, width = weight_block_size or weight.shape
    floats = codes.float() * scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    own = (
        {"weight_scale_inv": scales}
        if weight_block_size
        else {"weight_scale": scales[0, 0], "input_scale": torch.ones(())}
    )
    return {"weight": codes} | own, floats


def _compressed(layout, **weights):
    return "compressed-tensors", {"format": layout, "config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}


PACKERS = {"gptq": pack_gptq, "awq": pack_awq, "compressed-tensors": pack_compressed, "fp8": pack_fp8}
ACT_ORDER = "gptq", {"bits": 4, "group_size": 64, "sym": False, "desc_act": True}
EXPERTS = "qwen3_moe", QWEN_MOE | {"hidden_size": 192, "moe_intermediate_size": 128, "num_experts": 4}
RAGGED, EVEN = ("qwen2", WIDTHS), ("llama", EVEN_WIDTHS | {"attention_bias": True})
FORMATS = {
    "gptq": (*RAGGED, "gptq", {"bits": 4, "group_size": 64, "sym": True}),
    "gptq-act-order": (*RAGGED, *ACT_ORDER),
    "gptq-v2-8-bits": (*EVEN, "gptq", {"bits": 8, "group_size": 32, "sym": False, "checkpoint_format": "gptq_v2"}),
    "gptq-by-rows": (*RAGGED, "gptq", {"bits": 4, "group_size": -1, "sym": False}),
    "gptq-experts": (*EXPERTS, "gptq", {"bits": 4, "group_size": 64, "sym": True}),
    "gptq-experts-act-order": (*EXPERTS, *ACT_ORDER),
    "awq": (*EVEN, "awq", {"bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}),
    "w4a16": (*EVEN, *_compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)),
    "w4a16-zeros": (
        *EVEN,
        *_compressed("pack-quantized", num_bits=4, strategy="group", group_size=64, symmetric=False),
    ),
    "w8a16": (*RAGGED, *_compressed("pack-quantized", num_bits=8, strategy="channel")),
    "w8a8": (*RAGGED, *_compressed("int-quantized", num_bits=8, strategy="channel")),
    "w8a8-zeros": (*EVEN, *_compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False)),
    "fp8-by-rows": (*RAGGED, *_compressed("float-quantized", type="float", strategy="channel")),
    "fp8-compressed-blocks": (
        *EVEN,
        *_compressed("float-quantized", type="float", strategy="block", block_structure=[32, 64]),
    ),
    "fp8": (*RAGGED, "fp8", {}),
    "fp8-blocks": (*EVEN, "fp8", {"weight_block_size": [64, 64]}),
    "fp8-experts": (*EXPERTS, "fp8", {"weight_block_size": [64, 64]}),
}


def save_quantised(folder, case):
    """The checkpoint, and its twin."""
    family, sizes, method, settings = FORMATS[case]
    torch.manual_seed(0)
    twin = save_model(folder / "twin", family, **sizes)
    floats, packed, pack = load_file(twin / "model.safetensors"), {}, partial(PACKERS[method], **settings)
    for name, tensor in floats.items():
        if name.endswith("_proj.weight"):
            own, floats[name] = pack(module := name.removesuffix(".weight"), tensor)
            packed |= {f"{module}.{suffix}": value.contiguous() for suffix, value in own.items()}
        else:
            packed[name] = tensor
    save_file({name: tensor.contiguous() for name, tensor in floats.items()}, twin / "model.safetensors")
    quantised = shutil.copytree(twin, folder / case)
    save_file(packed, quantised / "model.safetensors")
    edit_json(
        quantised / "config.json", quantization_config=json.loads(json.dumps({"quant_method": method} | settings))
    )
    return quantised, twin
