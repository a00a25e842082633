"""Rewrites a dense checkpoint in each quantizer's file layout, rounding to the nearest code.

The real quantizers choose better codes, which changes neither the size nor the speed.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad

Encoded = tuple[dict[str, Tensor], Tensor]
"""A module's tensors by suffix, and the values that they stand for."""


@dataclass(frozen=True)
class Format:
    """One quantizer's layout: its config, and the function that encodes a weight."""

    bits: int
    config: Mapping[str, Any]
    encode: Callable[[Tensor], Encoded]


def _round(weight: Tensor, bits: int, groups: Tensor, symmetric: bool) -> tuple[Tensor, ...]:
    """Returns codes, scales, zero points and values."""
    index, shape = groups.expand_as(weight), (len(weight), int(groups.max()) + 1)
    low = torch.zeros(shape).scatter_reduce(1, index, weight, "amin")
    high = torch.zeros(shape).scatter_reduce(1, index, weight, "amax")
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    spread = torch.maximum(high, -low) / (middle - 1) if symmetric else (high - low) / top
    scales = spread.clamp(min=1e-6).half()
    zeros = torch.full(shape, middle) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def _words(fields: Tensor, bits: int) -> Tensor:
    """Pack along the last axis into int32, lowest bits first."""
    count = 32 // bits
    fields = pad(fields.long(), (0, -fields.shape[1] % count)).reshape(len(fields), -1, count)
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _runs(weight: Tensor, size: int) -> Tensor:
    return torch.arange(weight.shape[1]) // (size if size > 0 else weight.shape[1])


def gptq(
    bits: int, size: int, *, sym: bool = True, act_order: bool = False, v2: bool = False
) -> Format:
    def encode(weight: Tensor) -> Encoded:
        groups = _runs(weight, size)
        if act_order:  # Seeded by the width, so that q, k and v share an order, as they really do.
            groups = groups[torch.randperm(len(groups), generator=torch.manual_seed(len(groups)))]
        codes, scales, zeros, values = _round(weight, bits, groups, sym)
        offset = 0 if v2 else int(_words(torch.ones(1, 32 // bits), bits))
        tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits) - offset}
        return tensors | {"scales": scales.T, "g_idx": groups.int()}, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym}
    layout = "gptq_v2" if v2 else "gptq"
    return Format(bits, config | {"desc_act": act_order, "checkpoint_format": layout}, encode)


def awq(size: int) -> Format:
    def along_outputs(fields: Tensor) -> Tensor:
        eights = fields.T.reshape(fields.shape[1], -1, 8)
        return _words(eights[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(weight: Tensor) -> Encoded:
        codes, scales, zeros, values = _round(weight, 4, _runs(weight, size), False)
        tensors = {"qweight": along_outputs(codes), "qzeros": along_outputs(zeros)}
        return tensors | {"scales": scales.T}, values

    return Format(
        4, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}, encode
    )


def _compressed(layout: str, encode: Callable[[Tensor], Encoded], **weights: Any) -> Format:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Format(weights["num_bits"], config, encode)


def w4a16(size: int, *, symmetric: bool = True) -> Format:
    def encode(weight: Tensor) -> Encoded:
        codes, scales, zeros, values = _round(weight, 4, _runs(weight, size), symmetric)
        tensors = {"weight_packed": _words(codes, 4), "weight_scale": scales}
        points = {} if symmetric else {"weight_zero_point": _words(zeros.T, 4).T}
        return tensors | points | {"weight_shape": torch.tensor(weight.shape)}, values

    return _compressed("pack-quantized", encode, type="int", num_bits=4, group_size=size)


def w8a8() -> Format:
    def encode(weight: Tensor) -> Encoded:
        codes, scales, _, values = _round(weight, 8, _runs(weight, -1), True)
        return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values

    return _compressed("int-quantized", encode, type="int", num_bits=8)


def fp8(*, per_tensor: bool = False) -> Format:
    def encode(weight: Tensor) -> Encoded:
        largest = weight.abs().max().view(1) if per_tensor else weight.abs().amax(1, keepdim=True)
        scales = (largest / 448).bfloat16()
        codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales}, codes.float() * scales.float()

    return _compressed("float-quantized", encode, type="float", num_bits=8)


def _block_fp8(weight: Tensor, block: tuple[int, int] | None, dtype: torch.dtype) -> Encoded:
    height, width = block or weight.shape
    padded = pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    largest = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).abs().amax((1, 3))
    scales = (largest / 448).to(dtype)
    spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    spread = spread[: len(weight), : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv": scales if block else scales.squeeze()}
    return tensors, codes.float() * spread


def block_fp8(
    block: tuple[int, int] | None = (128, 128), dtype: torch.dtype = torch.bfloat16
) -> Format:
    """`quant_method: fp8`, with scales of `dtype`. Without a block, a tensor has one scale."""
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return Format(8, config, partial(_block_fp8, block=block, dtype=dtype))


def _in_groups(weight: Tensor, size: int) -> Tensor:
    return pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))


def _e2m1(weight: Tensor, scales: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns bytes of two FP4 codes, the first in the low half, and their values."""
    weight = weight.contiguous()
    sizes, spread = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), scales[:, _runs(weight, size)]
    index = torch.bucketize((weight / spread).nan_to_num().abs(), (sizes[1:] + sizes[:-1]) / 2)
    codes = (index + 8 * (weight < 0)).byte()
    return codes[:, ::2] | codes[:, 1::2] << 4, sizes[index] * weight.sign() * spread


def encode_mxfp4(weight: Tensor) -> Encoded:
    """One expert's `blocks` and `scales`, as in gpt-oss. The inputs must be a multiple of 32."""
    exponents = _in_groups(weight, 32).abs().amax(-1).frexp().exponent - 3
    pairs, values = _e2m1(weight, torch.exp2(exponents.float()), 32)
    return {"blocks": pairs.unflatten(1, (-1, 16)), "scales": (exponents + 127).byte()}, values


def mxfp4() -> Format:
    """MXFP4 as compressed-tensors saves it, which suits any family."""

    def encode(weight: Tensor) -> Encoded:
        inputs = weight.shape[1]
        tensors, values = encode_mxfp4(pad(weight, (0, -inputs % 32)))
        pairs = tensors["blocks"].flatten(1)[:, : inputs // 2]
        return {"weight_packed": pairs, "weight_scale": tensors["scales"]}, values[:, :inputs]

    return _compressed("mxfp4-pack-quantized", encode, type="float", num_bits=4, group_size=32)


def nvfp4(*, modelopt: bool = False) -> Format:
    def encode(weight: Tensor) -> Encoded:
        factor = weight.abs().max() / (6 * 448)
        largest = _in_groups(weight, 16).abs().amax(-1)
        scales = (largest / 6 / factor).clamp(max=448).to(torch.float8_e4m3fn)
        pairs, values = _e2m1(weight, scales.float() * factor, 16)
        if modelopt:
            return {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor}, values
        tensors = {"weight_packed": pairs, "weight_scale": scales}
        return tensors | {"weight_global_scale": 1 / factor.view(1)}, values

    if modelopt:
        return Format(4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, encode)
    return _compressed("nvfp4-pack-quantized", encode, type="float", num_bits=4, group_size=16)


def _nf4(weight: Tensor, nested: bool) -> Encoded:
    def nearest(values: Tensor, levels: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        blocks = pad(values, (0, -len(values) % size)).view(-1, size)
        largest = blocks.abs().amax(1).clamp(min=1e-12)
        codes = torch.bucketize(blocks / largest[:, None], (levels[1:] + levels[:-1]) / 2)
        return codes.flatten()[: len(values)], largest, torch.arange(len(values)) // size

    # bitsandbytes' table: zero, and seven negative and eight positive quantiles of the normal.
    low, high = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, n)) for n in (8, 9))
    levels = torch.cat([-low[1:].flip(0), high]) / high.max()
    codes, scales, blocks = nearest(weight.flatten(), levels, 64)
    state: dict[str, Any] = {"quant_type": "nf4", "blocksize": 64, "shape": list(weight.shape)}
    tensors = {"weight.absmax": scales, "weight.quant_map": levels}
    if nested:
        inner, offset = torch.linspace(-1, 1, 256), float(scales.mean())
        small, outer, spans = nearest(scales - offset, inner, 256)
        scales = inner[small] * outer[spans] + offset
        state |= {"nested_blocksize": 256, "nested_offset": offset}
        tensors |= {"weight.absmax": small.byte(), "weight.nested_absmax": outer}
        tensors["weight.nested_quant_map"] = inner
    tensors["weight"] = (codes[::2] << 4 | codes[1::2]).byte()[:, None]
    text = list(json.dumps(state).encode())
    tensors["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(text, dtype=torch.uint8)
    return tensors, (levels[codes] * scales[blocks]).view_as(weight)


def nf4(*, nested: bool = True) -> Format:
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return Format(4, config, partial(_nf4, nested=nested))


def write(
    source: Path, target: Path, format_: Format, *, head: bool = False, twin: Path | None = None
) -> Path:
    """Quantize the layers' projections. `twin` gets a float32 checkpoint of the same values."""
    packed, plain = {}, {}
    for file in sorted(source.glob("*.safetensors")):
        for name, weight in load_file(file).items():
            module = name.removesuffix(".weight")
            if module.endswith("_proj") or (head and module == "lm_head"):
                tensors, weight = format_.encode(weight.float())
                packed |= {
                    f"{module}.{key}": tensor.contiguous() for key, tensor in tensors.items()
                }
            else:
                packed[name] = weight
            if twin:
                plain[name] = weight.float().contiguous()
    config = json.loads((source / "config.json").read_text())
    for folder, tensors, more in (
        (target, packed, {"quantization_config": format_.config}),
        (twin, plain, {"dtype": "float32"}),
    ):
        if folder:
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
            (folder / "config.json").write_text(json.dumps(config | more))
    return target
