"""The trainer's settings: their defaults, the command line, and their validation."""

import dataclasses
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
import tyro

from psdpo_kit import wan
from psdpo_kit.core import console, provenance
from psdpo_kit.core.errors import format_option, require

POSITIVE = "tau beta lr rank batch_size save_every steps max_grad_norm shift max_error_ratio"
NON_NEGATIVE = "switch_step warmup_steps sft_weight"
RELEASED_CODE_HASH = "446ac55e12181c2635cf62ceb8d735f2"  # Of psdpo_min.py as it is shipped.


class BaseConfig:
    """The base of the script's Config. It declares the settings that the kit reads.

    A setting that the caller omits comes from SFT_DEFAULTS if the objective is SFT, else from the
    model's psdpo.json, else from the dataclass.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    SFT_DEFAULTS: ClassVar[dict[str, Any]]
    data: Path | None
    columns: tuple[str, ...]
    video_dir: Path | None
    out: Path
    model: str
    transformer: Path | None
    expert: str | None
    init_lora: Path | None
    objective: str
    tau: float
    sft_weight: float
    steps: int | None
    switch_step: int | None
    batch_size: int
    seed: int
    precision: Literal["bf16", "fp32"]
    frames: int | None
    height: int | None
    width: int | None
    fps: float | None
    device: Literal["auto", "cuda", "cpu", "mps"]
    fast: bool
    recompute: str
    save_every: int
    max_error_ratio: float
    val_share: float
    val_data: Path | None
    sample_prompts: Path | None
    cache_dir: Path | None
    tracker: str
    dry_run: bool
    allow_code_change: bool
    allow_other_stretch: bool
    merge_lora: Path | None

    def __new__(cls, **given: object) -> Self:
        self = super().__new__(cls)
        vars(self)["given_names"] = set(given)
        return self

    def __post_init__(self) -> None:
        values = vars(self)  # The dataclass is frozen, so its values are set through this.
        given_names = values.pop("given_names")
        values["model"] = str(self.model)
        for name, annotation in BaseConfig.__annotations__.items():
            if annotation in (Path, Path | None) and values[name] is not None:
                values[name] = Path(values[name])
        if given_names != values.keys():  # dataclasses.replace gives every setting.
            is_default = self.model == wan.DEFAULT_MODEL  # So Config() needs no network.
            defaults = {} if is_default else wan.PretrainedWan(self.model).training_defaults
            defaults = defaults | (self.SFT_DEFAULTS if self.objective == "sft" else {})
            values |= {name: value for name, value in defaults.items() if name not in given_names}


def parse_config[C: BaseConfig](
    config_type: type[C], args: Sequence[str] | None, demo_is_fast: Callable[[], bool]
) -> C:
    """Parse the command line. The first passes find what the other defaults depend on."""
    console.handle_version_option(args)
    console.check_repeated_options(args)
    first_pass = tyro.cli(config_type, args=args)
    given: dict[str, object] = {"objective": first_pass.objective, "model": first_pass.model}
    if not first_pass.data and not first_pass.merge_lora:
        device = "auto" if torch.cuda.is_available() else "cpu"
        given |= {"model": "miniwan", "out": "runs/demo", "device": device, "fast": demo_is_fast()}
        given["model"] = tyro.cli(config_type, args=args, default=config_type(**given)).model
    return tyro.cli(config_type, args=args, default=config_type(**given))


def check_config(cfg: BaseConfig) -> None:
    """Reject invalid values, whether they came from Python or from the command line."""
    for field in dataclasses.fields(cfg):
        value = vars(cfg)[field.name]
        setting = f"{format_option(field.name)}={value}"
        if typing.get_origin(field.type) is Literal:
            choices = typing.get_args(field.type)
            require(value in choices, f"{setting} must be one of {', '.join(map(str, choices))}.")
        if value is not None and field.name in POSITIVE.split():
            require(value > 0, f"{setting} must be positive.")
        if value is not None and field.name in NON_NEGATIVE.split():
            require(value >= 0, f"{setting} must not be negative.")
    require(0 <= cfg.val_share < 1, f"--val-share={cfg.val_share} must be in [0, 1).")
    require(not (cfg.val_share and cfg.val_data), "pass only one of --val-share and --val-data.")
    message = "--sample-prompts needs both experts, and --expert loads one. Use `generate`."
    require(not (cfg.sample_prompts and cfg.expert), message)
    message = "--sft-weight is for pairs. --objective sft already uses the flow-matching loss."
    require(not (cfg.sft_weight and cfg.objective == "sft"), message)


def resolve_model(cfg: BaseConfig) -> wan.PretrainedWan:
    """Read the configs of the model, which must have one transformer in use."""
    pretrained = wan.PretrainedWan(cfg.model, cfg.transformer, expert=cfg.expert)
    message = f"{cfg.model} has two experts. Select one with --expert high or --expert low."
    require(len(pretrained.transformers) == 1, message)
    return pretrained


def is_unedited(script: provenance.Script) -> bool:
    return provenance.hash_values(script.hash_definitions()) == RELEASED_CODE_HASH
