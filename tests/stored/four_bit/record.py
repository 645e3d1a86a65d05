"""Has each format's makers quantise one random matrix, and keeps their tensors, their settings and their own reading.

`python record.py MAKER` needs that maker's package. These wrote the folders beside this file:

    awq               autoawq 0.2.7
    gptq              auto-gptq 0.7.1
    gptqmodel         gptqmodel 7.7.0
    compressed        compressed-tensors 0.21.0
    early_compressed  compressed-tensors 0.10.2, since later releases have no act-order
    modelopt          nvidia-modelopt 0.49.0
"""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

ROWS, COLUMNS = 32, 128


def linear(dtype):
    """Its rows and columns differ in size, so that no two scales are alike."""
    module = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    module.weight.data = (torch.randn(ROWS, COLUMNS) * torch.rand(COLUMNS) * (0.1 + torch.rand(ROWS, 1)) / 8).to(dtype)
    return module


def save(name, tensors, settings, values):
    (folder := Path(__file__).with_name(name)).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}, indent=2, default=str) + "\n")
    tensors = {f"head.{ending}": tensor.detach().contiguous() for ending, tensor in tensors.items()}
    save_file(tensors | {"expected": values.detach().contiguous()}, folder / "model.safetensors")


def without_init(*packages):
    """These import all their models and kernels first, which needs a GPU or an older transformers."""
    for package in packages:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def awq():
    without_init("awq", "awq.models")
    sys.modules["datasets"] = mock.Mock()
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    module, settings = linear(torch.float16), mock.Mock(group_size=64, zero_point=True, w_bit=4)
    module.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, module.weight.data)
    packed = WQLinear_GEMM.from_linear(module, 4, 64, False, scales.T.contiguous(), zeros.T.contiguous())
    values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    save("awq", packed.state_dict(), AwqConfig(q_group_size=64).to_transformers_dict(), values)


def gptq():
    without_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ
    from transformers import GPTQConfig

    for name, size, symmetric, act_order in (("gptq-rows", -1, True, False), ("gptq-act-order", 32, False, True)):
        solver = GPTQ(module := linear(torch.float16))
        solver.quantizer.configure(4, perchannel=True, sym=symmetric, mse=False)
        solver.add_batch(torch.randn(512, COLUMNS) * torch.rand(COLUMNS), None)
        with mock.patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=size, actorder=act_order)
        (packed := QuantLinear(4, size, COLUMNS, ROWS, False)).pack(module, *found)
        settings = {"bits": 4, "group_size": size, "sym": symmetric, "desc_act": act_order}
        save(name, packed.state_dict(), GPTQConfig(**settings).to_dict(), packed(torch.eye(COLUMNS).half()).T)


def gptqmodel():
    without_init("gptqmodel", "gptqmodel.models")
    vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None, QuantizeConfig=None)
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig, Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    module = linear(torch.float16)
    module.weight.data[3].abs_()  # Its zero points are 0, which version 1 cannot hold without borrowing.
    for name, packing in (("gptqmodel-v1", "gptq"), ("gptqmodel-v2", "gptq_v2")):
        settings = QuantizeConfig(
            bits=4, group_size=32, sym=False, desc_act=False, format=packing, offload_to_disk=False
        )
        (quantiser := Quantizer(settings)).configure(perchannel=True)
        quantiser.find_params(module.weight.data.float().reshape(-1, 32), weight=True)
        packed = TorchLinear(4, 32, False, False, COLUMNS, ROWS)
        scales, zeros = quantiser.scale.reshape(ROWS, -1), quantiser.zero.reshape(ROWS, -1)
        module.weight.data = quantiser.quantize(module.weight.data.float().reshape(-1, 32)).reshape(ROWS, -1).half()
        packed.pack_original(module, scales, zeros, torch.arange(COLUMNS, dtype=torch.int32) // 32)
        packed.post_init()
        values = packed.dequantize_weight().T
        if packing == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, settings)
        tensors = {ending: getattr(packed, ending) for ending in ("qweight", "qzeros", "scales", "g_idx")}
        save(name, tensors, settings.to_dict(), values)


def compressed():
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for name, preset, changes in (
        ("w4a16", "W4A16", {}),
        ("w4a16-zero-points", "W4A16_ASYM", {"group_size": 32}),
        ("w4a16-channels", "W4A16", {"group_size": None, "strategy": "channel"}),
        ("nvfp4-compressed", "NVFP4A16", {}),
    ):
        scheme = q.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
        model = torch.nn.ModuleDict({"head": (head := linear(torch.bfloat16))})
        q.apply_quantization_config(model, q.QuantizationConfig(config_groups={"group_0": scheme}))
        groups, whole = head.weight.data.reshape(ROWS, -1, scheme.weights.group_size or COLUMNS), None
        if hasattr(head, "weight_global_scale"):
            head.weight_global_scale.data = whole = generate_gparam(groups.min(), groups.max())
        scales, zero_points = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, whole)
        head.weight_scale.data.copy_(scales), head.weight_zero_point.data.copy_(zero_points)
        (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
        tensors = {ending: tensor.clone() for ending, tensor in head.state_dict().items()}
        (folder := Path(__file__).with_name(name)).mkdir(exist_ok=True)
        compressor.update_config(folder)
        compressor.decompress_model(model)
        save(name, tensors, json.loads((folder / "config.json").read_text())["quantization_config"], head.weight)


def early_compressed():
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    weights, matrix = (
        q.QuantizationArgs(num_bits=4, group_size=32, actorder="group"),
        linear(torch.bfloat16).weight.data,
    )
    index = (torch.randperm(COLUMNS) // 32).int()
    groups = matrix[:, index.argsort()].reshape(ROWS, -1, 32)
    scales, zero_points = calculate_qparams(groups.amin(2), groups.amax(2), weights)
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(matrix, scales, weights, zero_points, index)
    tensors |= {"weight_scale": scales, "weight_g_idx": index}
    scheme = q.QuantizationScheme(targets=["Linear"], weights=weights)
    settings = q.QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized").model_dump()
    save("w4a16-act-order", tensors, settings, compressor.decompress_weight(tensors, weights))


def modelopt():
    import modelopt.torch.quantization as q
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import get_quant_config
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = torch.nn.ModuleDict({"head": linear(torch.bfloat16)})
    q.quantize(model, q.NVFP4_DEFAULT_CFG, lambda model: model["head"](torch.randn(8, COLUMNS).bfloat16()))
    settings = convert_hf_quant_config_format(get_quant_config(model))
    _export_quantized_weight(head := model["head"], torch.bfloat16)
    tensors = {ending: tensor for ending, tensor in head.state_dict().items() if "quantizer" not in ending}
    scales = {"scale": head.weight_scale, "double_scale": head.weight_scale_2, "block_sizes": {-1: 16}}
    values = NVFP4QTensor((ROWS, COLUMNS), torch.bfloat16, head.weight.data).dequantize(**scales)
    save("nvfp4-modelopt", tensors, settings, values)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
