"""Wan's stages for the benchmark: sampling, decoding, encoding and training, on random weights."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import WanPipeline
from torch import Tensor

import psdpo_min
from experiments import architectures, stock
from fast.sampling import accelerate_sampler
from fast.vae import accelerate_vae
from psdpo_kit import cost, wan
from psdpo_kit.core import devices
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan import lora, sampling

TEXT_ROWS = 128  # Tokens in a prompt. WISA's captions have about this many.
CANDIDATE_PASSES = 50  # 25 guided steps.
REUSE_PASSES = 30  # 20 steps, with guidance reused over the last half.
PAIRS_PER_CANDIDATE = 0.6  # The recipe draws 6,000 pairs from 10,000 candidates.


class Contender(NamedTuple):
    run: Callable[[], Tensor]  # The result is compared with the quickest stock contender's.
    candidate_count: float  # One call does this stage's work for this many candidates.


type Contenders = dict[str, Contender]  # By name, which starts with "stock" or "fast".


class Workload(NamedTuple):
    model_directory: Path
    clip: ClipSpec
    layer_count: int
    precision: str

    @property
    def pretrained(self) -> wan.PretrainedWan:
        return wan.PretrainedWan(str(self.model_directory))

    def build_transformer(self) -> Any:
        config = self.pretrained.config | {"num_layers": self.layer_count}
        dtype = wan.DTYPES[self.precision]
        return architectures.build_random_transformer(config, dtype, devices.get_device())

    def resolve_settings(self, **options: Any) -> sampling.Settings:
        options |= self.clip._asdict() | {"precision": self.precision, "fast": True}
        config = sampling.GenerationConfig(**options)
        return sampling.resolve_sampling_config(config, self.pretrained, {})

    @property
    def batch_size(self) -> int:
        """Stock gets the product's batch too. On a CPU, one video keeps the run short."""
        planner = cost.GenerationPlanner(self.pretrained, self.resolve_settings(), 0)
        return planner.batch_size if torch.cuda.is_available() else 1


def build_sampling(workload: Workload, has_lora: bool) -> Contenders:
    """Every pass takes the same time, so a few steps are timed, and scaled to a candidate's."""
    pretrained, batch_size = workload.pretrained, workload.batch_size
    stock_model, fast_model = workload.build_transformer(), workload.build_transformer()
    for model in (stock_model, fast_model) if has_lora else ():
        lora.attach_lora(model, architectures.build_random_lora(model))
    settings = workload.resolve_settings()
    sampler = sampling.Sampler(
        pretrained, {"transformer": fast_model}, settings, accelerate_sampler
    )
    stock_model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    pipeline = WanPipeline(None, None, None, sampler.scheduler, stock_model)
    pipeline.set_progress_bar_config(disable=True)
    noise = sampler.draw_noise(range(batch_size))
    negative, *texts = torch.randn(1 + batch_size, TEXT_ROWS, pretrained.config["text_dim"])

    def run_stock() -> Tensor:
        positive = wan.pad_text(torch.stack(texts)).to(stock_model.device)
        with stock.select_best_attention(pretrained.count_tokens(workload.clip), backward=False):
            return pipeline(
                prompt_embeds=positive,
                negative_prompt_embeds=wan.pad_text(negative).to(positive).expand_as(positive),
                latents=noise,
                num_inference_steps=2,
                guidance_scale=settings["guidance"],
                output_type="latent",
            ).frames

    def run_fast(guidance_reuse: float) -> Tensor:
        settings.update(sampling_steps=2, guidance_reuse=guidance_reuse)
        return sampler.denoise(noise, texts, negative)

    return {
        "stock": Contender(run_stock, batch_size * 4 / CANDIDATE_PASSES),
        "fast": Contender(functools.partial(run_fast, 0), batch_size * 4 / CANDIDATE_PASSES),
        "reuse": Contender(functools.partial(run_fast, 0.5), batch_size * 3 / REUSE_PASSES),
    }


def build_vae(workload: Workload, decode: bool) -> Contenders:
    """Stock is in fp32, as diffusers documents it, and is timed both eager and compiled."""
    pretrained, clip = workload.pretrained, workload.clip
    names = "stock, eager", "stock, compiled", "fast"
    vaes = {name: pretrained.load_component("vae", torch.float32) for name in names}
    compiled = vaes["stock, compiled"]
    (compiled.decoder if decode else compiled.encoder).compile(dynamic=False)
    accelerate_vae(vaes["fast"])
    count = workload.batch_size if decode else 1
    shape = pretrained.get_latent_shape(clip) if decode else (3, *clip[:3])
    inputs = torch.randn(count, *shape, device=devices.get_device())

    @torch.no_grad()
    def run(vae: Any) -> Tensor:
        if decode:
            return vae.decode(inputs.to(vae.post_quant_conv.weight.dtype)).sample
        return vae.encode(inputs.clamp(-1, 1)).latent_dist.mode()

    return {name: Contender(functools.partial(run, vae), count) for name, vae in vaes.items()}


def build_training(workload: Workload, recompute: Any = "auto") -> Contenders:
    """Time a step of two pairs. The rate is 0, so that all contenders keep the same weights."""
    tokens = workload.pretrained.count_tokens(workload.clip)
    architecture = architectures.ARCHITECTURES["1.3B"]
    pairs = [
        architectures.build_random_pair(architecture, workload.clip, TEXT_ROWS, n) for n in (0, 1)
    ]
    # β is small, so that the gradients are compared, and not the sigmoid's slope.
    cfg = psdpo_min.Config(batch_size=len(pairs), lr=0, beta=1, fast=True, recompute=recompute)
    contenders = {}

    def add_contender(name: str, weights: list[Any], run_step: Callable[[], object]) -> None:
        generator = torch.Generator().manual_seed(0)
        for weight in weights:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 300)

        def run() -> Tensor:
            run_step()
            return torch.cat([weight.grad.flatten() for weight in weights])

        contenders[name] = Contender(run, len(pairs) / PAIRS_PER_CANDIDATE)

    def run_stock(trainer: stock.StockTrainer) -> None:
        with stock.select_best_attention(tokens, backward=True):
            trainer.run_step(pairs, cfg.beta)

    for name, checkpointed in ("stock, checkpointed", True), ("stock, not checkpointed", False):
        model = workload.build_transformer()
        trainer = stock.StockTrainer(model, psdpo_min.LORA_TARGETS, cfg.rank, checkpointed)
        add_contender(name, trainer.weights, functools.partial(run_stock, trainer))
    transformer = workload.build_transformer()
    devices.release_memory()
    learner = psdpo_min.make_learner(cfg, transformer, {}, None)
    weights = list(learner.policy.weights.values())
    add_contender("fast", weights, lambda: psdpo_min.train_step(cfg, learner, pairs, 1))
    return contenders
