"""What --fast checks before it starts: its tools, and that its block is still diffusers' block."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch

from fast import block
from psdpo_kit import wan
from psdpo_kit.core import devices
from psdpo_kit.core.errors import raise_if_errors, require

LIBRARIES = "torch", "diffusers", "peft"


def find_missing_tool(cuda: bool) -> str | None:
    """Name the first thing that compiling needs and this machine lacks."""
    if cuda and not importlib.util.find_spec("triton"):
        return "Triton (pip install triton)"
    if cuda:
        language = "C"
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    else:
        default = {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
        language = "C++"
        compilers = [os.environ.get("CXX", default)]
    if not any(map(shutil.which, compilers)):
        return f"a {language} compiler ({compilers[0]})"
    # Triton and Inductor both build Python extensions, against the headers in this directory.
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return f"Python.h (on Debian or Ubuntu, python{sysconfig.get_python_version()}-dev)"
    return None


def check_tools() -> None:
    missing = find_missing_tool(devices.get_device().type == "cuda")
    require(not missing, f"--fast needs {missing}. Install it, or omit --fast.")


@torch.no_grad()
def check_block_equivalence(config: dict[str, Any]) -> None:
    """Run a tiny random Wan through diffusers' block and this package's, in fp32 on the CPU."""
    from diffusers import WanTransformer3DModel

    tiny = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = WanTransformer3DModel.from_config(config | tiny | {"text_dim": 8})
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) / 4)  # No norm stays 1, and no bias stays 0.
        videos = torch.randn(2, config["in_channels"], 2, 4, 6)
        text = torch.randn(2, 3, 8)
    timestep = torch.tensor([300.0, 800.0])
    expected = model(videos, timestep, wan.pad_text(text)).sample
    try:
        weights = block.collect_weights(model.blocks[0])
        model.blocks[0].forward = functools.partial(block.run_block, weights)
        actual = model(videos, timestep, wan.pad_text(text, 4)).sample
        matches = (actual - expected).norm() < 1e-5 * expected.norm()  # Rounding is about 1e-7.
    except (AttributeError, TypeError, RuntimeError):
        matches = False
    version = importlib.metadata.version("diffusers")
    require(
        matches,
        f"--fast has its own copy of Wan's block, and diffusers {version} computes this model's "
        "block differently. Omit --fast, or install diffusers 0.44.",
    )


def check_unmodified_blocks(transformer: Any) -> None:
    """Refuse changes inside a block, such as a hook, which our copy of the block would skip."""
    with torch.device("meta"):
        stock = type(transformer).from_config(transformer.config | {"num_layers": 1}).blocks[0]

    def describe_module(module: Any) -> tuple[Any, ...]:
        module = getattr(module, "base_layer", module)  # peft wraps the layers that it adapts.
        return type(module), module.extra_repr(), type(getattr(module, "processor", None))

    errors = []
    for index, layer in enumerate(transformer.blocks):
        modules = dict(layer.named_modules())
        changed = [
            name
            for name, module in stock.named_modules()
            if name not in modules or describe_module(modules[name]) != describe_module(module)
        ]
        for name, module in modules.items():
            hooks = module._forward_hooks | module._forward_pre_hooks | module._backward_hooks
            if (hooks and name) or not has_class_forward(module):  # A block's own hooks still run.
                changed.append(name)
        errors += [
            f"blocks.{index}.{name}".strip(".") + " is replaced or hooked" for name in changed
        ]
    raise_if_errors(errors[:3], "--fast cannot follow changes inside Wan's blocks, so omit it")


def has_class_forward(module: Any) -> bool:
    """Return whether a module runs its class's forward, as it is or under autocast."""
    forward = module.forward
    if getattr(forward, "__globals__", {}).get("__name__") == torch.autocast.__module__:
        forward = forward.__wrapped__
    return getattr(forward, "__func__", None) is type(module).forward
