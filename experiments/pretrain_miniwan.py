"""Rebuild miniwan from scratch, in about an hour on one core.

OMP_NUM_THREADS=1 python -m experiments.pretrain_miniwan --out runs/miniwan
"""

import functools
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import tokenizers
import torch
import tyro
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, patchify, unpatchify
from safetensors.torch import load
from tokenizers.models import WordLevel
from torch import Tensor, nn
from tqdm import trange
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from fast import block, machine
from miniwan import world
from psdpo_kit import wan
from psdpo_kit.core import hub
from psdpo_min import noise_level, velocity_error

CAPTION_NOISE = 0.5  # The probability that each word of a caption is drawn again at random.


def draw_scenes(count: int, rng: random.Random) -> tuple[list[world.Scene], Tensor]:
    """Draw random scenes and their tracks. Most of the tracks break a law."""
    scenes = rng.choices(list(world.SCENES.values()), k=count)
    return scenes, world.simulate(scenes, [world.draw_fault(s, rng) for s in scenes], rng)


def normalize_pixels(clips: Tensor) -> Tensor:
    return clips.movedim(-1, 1).contiguous() / 127.5 - 1


def fit_model(model: nn.Module, compute_loss: Callable[[float], Tensor], steps: int) -> None:
    """Train with Muon on the matrices and Adam on the rest. The last 60% of the steps decay."""
    weights = [p for p in model.parameters() if p.squeeze().ndim > 1 and len(p) > 1]
    vectors = [p for p in model.parameters() if not any(p is w for w in weights)]
    matrices = [w.detach().view(len(w), -1) for w in weights]  # Muon takes only matrices.
    optimizers = [torch.optim.Muon(matrices, 0.01, weight_decay=0), torch.optim.Adam(vectors, 2e-3)]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda i: min((i + 1) / 30, 1, (1 - i / steps) / 0.6))
        for o in optimizers
    ]
    for step in (bar := trange(steps, desc=type(model).__name__, mininterval=5)):
        with torch.autocast("cpu", torch.bfloat16):
            loss = compute_loss(step / steps)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for matrix, weight in zip(matrices, weights, strict=True):
            matrix.grad = None if weight.grad is None else weight.grad.reshape(matrix.shape)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)


def resample_in_time(layer: WanResample, x: Tensor) -> Tensor:
    """Do to a whole clip what the layer does across its cached chunks. Frame 0 passes through."""
    if layer.mode == "downsample3d":
        rest = layer.time_conv(x)
    else:
        rest = torch.stack(layer.time_conv(x[:, :, 1:]).chunk(2, 1), 3).flatten(2, 3)
    return torch.cat([x[:, :, :1], rest], 2).contiguous(memory_format=torch.channels_last_3d)


def train_vae(steps: int, rng: random.Random) -> AutoencoderKLWan:
    vae = AutoencoderKLWan(
        base_dim=16, z_dim=8, dim_mult=[1, 2, 2], num_res_blocks=1, patch_size=2,
        temperal_downsample=[True, True], in_channels=12, out_channels=12,
    )  # fmt: skip
    # diffusers runs the VAE four frames at a time. These hooks let it train on whole clips.
    hooks = [
        layer.register_forward_hook(lambda m, _, out: resample_in_time(m, out))
        if layer.mode == "downsample3d"
        else layer.register_forward_pre_hook(lambda m, args: resample_in_time(m, args[0]))
        for layer in vae.modules()
        if isinstance(layer, WanResample)
    ]
    scenes, tracks = draw_scenes(8192, rng)

    def compute_loss(progress: float) -> Tensor:
        frames = 9 if progress < 0.75 else world.FRAMES
        size, count = rng.choice([(world.SMALL_SIZE, 6), (world.SIZE, 2)])
        start = rng.randint(0, world.FRAMES - frames)
        indices = rng.sample(range(len(scenes)), count)
        clips = world.render([scenes[i] for i in indices], tracks[indices], size)
        x = normalize_pixels(clips[:, start : start + frames])
        patches = patchify(x, 2).contiguous(memory_format=torch.channels_last_3d)
        mean, logvar = vae.quant_conv(vae.encoder(patches)).float().chunk(2, 1)
        z = mean + torch.randn_like(mean) * (logvar / 2).exp()
        y = unpatchify(vae.decoder(vae.post_quant_conv(z)).float().contiguous(), 2)
        error = torch.where((x == -1) & (y < -1), 0, y - x)  # Decoding clamps to black.
        weight = 1 + 3 * max(0, 1 - 2 * progress) * (x.amax(1, keepdim=True) > -1)
        kl = (mean.square() + logvar.exp() - logvar - 1).mean() / 2
        return (weight * (error.square() + 0.1 * error.abs())).mean() + 1e-3 * kl

    fit_model(vae, compute_loss, steps)
    for hook in hooks:
        hook.remove()
    with torch.no_grad():
        x = normalize_pixels(world.render(*draw_scenes(128, rng)))
        z = vae.encode(x).latent_dist.mode()
        print(f"VAE: {10 * (4 / (vae.decode(z).sample - x).square().mean()).log10():.1f} dB")
    std, mean = torch.std_mean(z, (0, 2, 3, 4))
    std = std.clamp(min=0.5)  # Channels that the KL term switched off must not be scaled up.
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    return vae


def build_text_encoder() -> tuple[PreTrainedTokenizerFast, UMT5EncoderModel]:
    """Return a word tokenizer, and a random encoder whose output the transformer learns to read."""
    words = ["<pad>", "</s>", "<unk>", *sorted(set(" ".join(world.SCENES).split()))]
    core = tokenizers.Tokenizer(WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = UMT5Config(vocab_size=len(words), **sizes)
    return tokenizer, UMT5EncoderModel(config).eval()


def draw_noisy_caption(scene: world.Scene, rng: random.Random) -> str:
    """Return a caption that is unreliable, as real ones are, so that semantics can rise or fall."""
    pairs = zip(scene, world.ATTRIBUTES, strict=True)
    words = [rng.choice(values) if rng.random() < CAPTION_NOISE else word for word, values in pairs]
    return "" if rng.random() < 0.1 else world.Scene(*words).prompt


def matmul_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """For so few tokens in bf16 on a CPU, batched products are quicker than any fused kernel."""
    logits = q @ k.mT * q.shape[-1] ** -0.5 + (0 if bias is None else bias)
    return logits.float().softmax(-1).to(v.dtype) @ v


def train_transformer(
    model: WanTransformer3DModel, directory: Path, steps: int, clips: int, rng: random.Random
) -> None:
    """Train at both sizes. Small clips are quick to learn from, so most of them come first."""
    pretrained = wan.PretrainedWan(str(directory))
    prompts = ["", *world.SCENES]
    texts = dict(zip(prompts, pretrained.load_text_encoder(torch.float32)(prompts), strict=True))
    rows = max(map(len, texts.values())) + 1  # The last row stands for all of the padding.
    texts = {prompt: wan.pad_text(text, rows) for prompt, text in texts.items()}
    encode = pretrained.load_video_encoder()
    corpus = {}
    for size in world.SMALL_SIZE, world.SIZE:
        batches = [draw_scenes(512, rng) for _ in range(clips // 512)]
        latents = [
            encode(part) for batch in batches for part in world.render(*batch, size).split(32)
        ]
        corpus[size] = [scene for scenes, _ in batches for scene in scenes], torch.cat(latents)

    run_block = torch.compile(block.run_block, dynamic=False)
    kernels = block.Kernels(attention=matmul_attention)
    for layer in model.blocks:
        layer.forward = functools.partial(run_block, block.collect_weights(layer, kernels))

    def compute_loss(progress: float) -> Tensor:
        is_small = rng.random() < (0.7 if progress < 0.2 else 0.25)
        scenes, latents = corpus[world.SMALL_SIZE if is_small else world.SIZE]
        indices = rng.sample(range(len(scenes)), 48)
        text = torch.stack([texts[draw_noisy_caption(scenes[i], rng)] for i in indices])
        z = latents[indices]
        sigma = noise_level(torch.rand(len(indices)), pretrained.shift)
        noise = torch.randn_like(z)
        velocity = model(z.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), 1000 * sigma, text).sample
        return velocity_error(velocity, z, noise).mean()

    fit_model(model, compute_loss, steps)
    model.save_pretrained(directory / "transformer")


def main(
    out: Path, vae_steps: int = 6000, transformer_steps: int = 16_000, clips: int = 16_384
) -> None:
    """Train the VAE, unless `out` already has one, and then the transformer.

    Args:
        out: The directory for the model.
        vae_steps: The VAE's optimiser steps.
        transformer_steps: The transformer's optimiser steps.
        clips: The number of clips of each size that the transformer trains on.
    """
    machine.configure_compiler()
    torch.manual_seed(0)
    if not (out / "vae").exists():
        train_vae(vae_steps, random.Random(0)).save_pretrained(out / "vae")
    torch.manual_seed(1)
    tokenizer, text_encoder = build_text_encoder()
    transformer = WanTransformer3DModel(
        num_layers=4, num_attention_heads=4, attention_head_dim=32, ffn_dim=384, freq_dim=64,
        in_channels=8, out_channels=8, text_dim=32, rope_max_seq_len=64,
    )  # fmt: skip
    nn.init.zeros_(transformer.proj_out.weight)
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    vae = AutoencoderKLWan.from_config(AutoencoderKLWan.load_config(out / "vae"))
    vae.load_state_dict(load((out / "vae/diffusion_pytorch_model.safetensors").read_bytes()))
    WanPipeline(tokenizer, text_encoder, vae, scheduler, transformer).save_pretrained(out)
    shutil.copy(hub.BUILT_IN["miniwan"] / "psdpo.json", out)
    train_transformer(transformer, out, transformer_steps, clips, random.Random(1))


if __name__ == "__main__":
    tyro.cli(main)
