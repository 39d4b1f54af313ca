"""The labelling stages of experiments/bench.py: stock transformers and torchvision against psdpo.

Both sides use the same random weights, and get the same sequence of inputs from memory. With
`full`, the models have their real architectures, and otherwise they are scaled down for a CPU.
"""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torchvision.models.optical_flow import raft

import pce_min
from experiments.bench_wan import Contender, Contenders
from psdpo_kit.core import devices
from psdpo_kit.core.video import ClipSpec, sample_frame_indices
from psdpo_kit.label import local_judge, models
from psdpo_kit.label.judges import Answer, Question, Reply, SampledFrames, VisionLanguageModel

CANDIDATES = 4
FAST = pce_min.JudgeConfig(fast=True)
ANSWERS = "A", "B", "C", "D", "yes", "no"
WORDS = re.findall(r"\w+", pce_min.COMPARISON.lower())
# Greedy text from random weights diverges by rounding. So both sides run the parser, and then judge
# with this fixed result.
EXPECTED = pce_min.Expected(" ".join(WORDS[:30]), moves=True, high_depth=False, high_flow=True)
TEMPLATE = (
    "<|im_start|>user\n{% for part in messages[0].content %}{% if part.type == 'text' %}"
    "{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}<|im_end|>\n<|im_start|>assistant\n"
)


type Prompts = list[tuple[str, list[np.ndarray]]]  # Each prompt with its candidates' frames.
type Run = Callable[[Prompts], Any]


def build_stage(stock: Run, fast: Run, clip: ClipSpec, prompt_count: int) -> Contenders:
    """Each video is a different part of a long one, in which a texture moves at a varying speed."""
    coarse = torch.rand(1, 3, 24, 48, generator=torch.Generator().manual_seed(0))
    image = F.interpolate(255 * coarse, clip[1:3], mode="bilinear")[0].byte().movedim(0, 2).numpy()
    speeds = np.random.default_rng(0).integers(1, 8, clip.frames + 64)
    frames = np.stack([np.roll(image, shift, 1) for shift in speeds.cumsum()])

    def run(function: Run, rng: np.random.Generator) -> Tensor:
        prompts = []
        for _ in range(prompt_count):
            starts = rng.choice(64, CANDIDATES, replace=False)
            text = " ".join(rng.choice(WORDS, rng.integers(70, 110)))
            prompts.append((text, [frames[start : start + clip.frames] for start in starts]))
        with torch.no_grad():
            return torch.tensor(function(prompts))

    return {
        name: Contender(
            functools.partial(run, function, np.random.default_rng(1)), CANDIDATES * prompt_count
        )
        for name, function in {"stock": stock, "fast": fast}.items()
    }


# The judge ----------------------------------------------------------------------------------------


def build_qwen(full: bool, is_shallow: bool = False) -> tuple[Any, Any]:
    """Return Qwen3-VL-8B, or a narrow one, and a processor with a token for each word or digit."""
    names = "vision_start", "vision_end", "image_pad", "video_pad", "im_start", "im_end"
    special = [f"<|{name}|>" for name in names]
    words = dict.fromkeys([*ANSWERS, "?", "**", "<pad>", *special, *WORDS, *"0123456789"])
    vocab = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?"))
    splitters = [tokenizers.pre_tokenizers.Whitespace(), tokenizers.pre_tokenizers.Digits(True)]
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splitters)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", extra_special_tokens=special
    )
    size = {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}, "patch_size": 16}
    image_processor = transformers.Qwen2VLImageProcessor(**size)
    video_processor = transformers.Qwen3VLVideoProcessor(**size)
    processor = transformers.Qwen3VLProcessor(image_processor, tokenizer, video_processor, TEMPLATE)

    heads, vision_heads = (32, 16) if full else (4, 2)
    is_deep = full and not is_shallow
    layers, vision_layers = (36, 27) if is_deep else (4, 3)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    text = {
        "vocab_size": 151_936 if full else len(vocab), "hidden_size": 128 * heads, "head_dim": 128,
        "intermediate_size": 384 * heads, "num_hidden_layers": layers, "rope_parameters": rope,
        "num_attention_heads": heads, "num_key_value_heads": heads // 4,
    }  # fmt: skip
    vision = {
        "depth": vision_layers, "hidden_size": 72 * vision_heads, "num_heads": vision_heads,
        "intermediate_size": 269 * vision_heads, "out_hidden_size": 128 * heads,
        "deepstack_visual_indexes": [8, 16, 24] if is_deep else [0, 1],
    }  # fmt: skip
    ids = {f"{name.removesuffix('_pad')}_token_id": vocab[f"<|{name}|>"] for name in names[:4]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    with devices.get_device():
        dtype = torch.bfloat16 if full else torch.float32
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    bias = torch.full_like(model.lm_head.weight[:, 0], -30.0)  # Only ANSWERS are ever generated.
    bias[: len(ANSWERS)] = 0
    model.lm_head.bias = nn.Parameter(bias)
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    return model.eval().requires_grad_(False), processor


class RandomQwen(local_judge.QwenModel):
    def parse_reply(self, reply: Reply, options: Sequence[str]) -> Answer:
        """Random weights ignore the options, so accept a reply that is not among them."""
        masses = [dict(reply.top_tokens).get(option, 1e-9) for option in options]
        return Answer([mass / sum(masses) for mass in masses], is_one_hot=False)


class StockQwen(VisionLanguageModel):
    """The processor on the device, then `generate`. A pair's two orders need no padding mask."""

    def __init__(self, qwen: RandomQwen) -> None:
        self.model, self.processor = qwen.model, qwen.processor
        self.build_conversation = qwen.build_conversation

    def run_generate(self, questions: Sequence[Question], **options: Any) -> Any:
        video_options = local_judge.build_video_options(local_judge.list_videos(questions))
        inputs = self.processor.apply_chat_template(
            [self.build_conversation(question) for question in questions],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "device": self.model.device} | video_options,
        ).to(self.model.device, self.model.dtype)
        return self.model.generate(**inputs, return_dict_in_generate=True, **options)

    def generate(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        with sdpa_kernel(local_judge.DECODING_BACKENDS):
            output = self.run_generate(questions, max_new_tokens=max_tokens)
        return list(self.processor.batch_decode(output.sequences[:, -max_tokens:]))

    def choose(self, questions: Sequence[Question], options: Sequence[str]) -> list[Answer]:
        ids = [ANSWERS.index(option) for option in options]
        size = 2 if local_judge.list_videos(questions) else len(questions)
        outputs = [
            self.run_generate(batch, max_new_tokens=1, output_logits=True).logits[0][:, ids]
            for batch in itertools.batched(questions, size)
        ]
        return [Answer(row, is_one_hot=False) for row in torch.cat(outputs).softmax(1).tolist()]


def build_judge_stage(full: bool, clip: ClipSpec, is_shallow: bool = False) -> Contenders:
    indices = sample_frame_indices(clip.frames, pce_min.JudgeConfig.judge_frames).tolist()
    names = "pixel change", "flow magnitude", "flow variance", "depth instability"

    def judge(model: VisionLanguageModel, prompts: Prompts) -> list[list[float]]:
        pce_min.parse_prompt(model, [prompt for prompt, _ in prompts])
        answers = []
        for prompt, videos in prompts:
            features = [
                pce_min.VideoFeatures(
                    SampledFrames(x, indices, clip.fps), dict.fromkeys(names, x[0, 0].mean() / 99)
                )
                for x in videos
            ]
            pairs = list(itertools.combinations(features, 2))
            answers += pce_min.ask_both_orders(model, prompt, EXPECTED, pairs)
        return [answer.probabilities for orders in answers for answer in orders]

    qwen = RandomQwen("random", *build_qwen(full, is_shallow), FAST.compiled)
    stock, fast = (functools.partial(judge, model) for model in (StockQwen(qwen), qwen))
    # `label` parses 64 prompts at once. With these few, the parser weighs more on both sides.
    prompt_count = (12 if clip.height < 480 else 4) if full and not is_shallow else 1
    return build_stage(stock, fast, clip._replace(frames=len(indices)), prompt_count)


# Flow, depth and the scorer -----------------------------------------------------------------------


def build_raft(full: bool) -> Any:
    """Return RAFT-large, or one with an eighth of its channels."""
    n = 32 if full else 4
    encoder = 2 * n, 2 * n, 3 * n, 4 * n, 8 * n
    model = raft._raft(
        feature_encoder_layers=encoder, feature_encoder_block=raft.ResidualBlock,
        feature_encoder_norm_layer=nn.InstanceNorm2d, context_encoder_layers=encoder,
        context_encoder_block=raft.ResidualBlock, context_encoder_norm_layer=nn.BatchNorm2d,
        corr_block_num_levels=4, corr_block_radius=4, motion_encoder_corr_layers=(8 * n, 6 * n),
        motion_encoder_flow_layers=(4 * n, 2 * n), motion_encoder_out_channels=4 * n,
        recurrent_block_hidden_state_size=4 * n, recurrent_block_kernel_size=((1, 5), (5, 1)),
        recurrent_block_padding=((0, 2), (2, 0)), flow_head_hidden_size=8 * n,
        use_mask_predictor=True, weights=None, progress=False,
    )  # fmt: skip
    return model.eval().to(devices.get_device())


def build_depth_anything(full: bool) -> tuple[Any, Any]:
    """Return Depth Anything Base, or a small one, and its processor."""
    n, layers, side = (64, 12, 518) if full else (8, 4, 126)
    backbone = transformers.Dinov2Config(
        hidden_size=12 * n, num_hidden_layers=layers, num_attention_heads=12 if full else 2,
        image_size=side, out_indices=list(range(layers - 3, layers + 1)),
        reshape_hidden_states=False, layerscale_value=0.3,
    )  # fmt: skip
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=12 * n, fusion_hidden_size=2 * n,
        neck_hidden_sizes=[3 * n // 2, 3 * n, 6 * n, 12 * n], head_hidden_size=n // 2,
    )  # fmt: skip
    with devices.get_device():
        model = transformers.DepthAnythingForDepthEstimation(config).eval()
    for module in model.modules():  # The default scale would shrink the output to almost nothing.
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    model.head.conv3.weight.data.abs_()  # A ReLU follows.
    processor = transformers.DPTImageProcessor(
        size={"height": side, "width": side}, keep_aspect_ratio=True, ensure_multiple_of=14,
        resample=3, image_mean=models.MEAN, image_std=models.STD,
    )  # fmt: skip
    return model, processor


def build_viclip_state(full: bool) -> dict[str, Tensor]:
    """Return the weights of ViCLIP-L, or of a small one."""
    vision, text, layers, patch = (1024, 768, 12, 14) if full else (128, 64, 2, 28)
    shapes: dict[str, tuple[int, ...]] = {
        "vision_encoder.conv1.weight": (vision, 3, 1, patch, patch),
        "vision_encoder.class_embedding": (vision,),
        "vision_encoder.positional_embedding": ((224 // patch) ** 2 + 1, vision),
        "vision_encoder.temporal_positional_embedding": (1, 8, vision),
        "vision_encoder.proj": (vision, text),
        "text_encoder.token_embedding.weight": (49_408, text),
        "text_encoder.positional_embedding": (32, text),
        "text_encoder.text_projection": (text, text),
    }
    modules: dict[str, tuple[int, ...]] = {"text_encoder.ln_final.": (text,)}
    modules |= dict.fromkeys(["vision_encoder.ln_pre.", "vision_encoder.ln_post."], (vision,))
    for tower, n, count in ("vision_encoder", vision, 2 * layers), ("text_encoder", text, layers):
        block = {"ln_1.": (n,), "attn.in_proj_": (3 * n, n), "attn.out_proj.": (n, n)}
        block |= {"ln_2.": (n,), "mlp.c_fc.": (4 * n, n), "mlp.c_proj.": (n, 4 * n)}
        for index, (name, shape) in itertools.product(range(count), block.items()):
            modules[f"{tower}.transformer.resblocks.{index}.{name}"] = shape
    for name, shape in modules.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    return {
        name: 0.02 * torch.randn(shape, device=devices.get_device())
        + bool(re.search(r"ln_\w+\.weight", name))
        for name, shape in shapes.items()
    }


def measure_videos(estimate: Callable, compute_metrics: Callable, prompts: Prompts) -> list:
    return [[*compute_metrics(estimate(x)).values()] for _, videos in prompts for x in videos]


def build_flow_stage(full: bool, clip: ClipSpec) -> Contenders:
    model = build_raft(full)

    def estimate(frames: np.ndarray) -> Tensor:
        x = models.resize_for_flow(frames, devices.get_device()).contiguous() / 127.5 - 1
        batches = zip(x[:-1].split(16), x[1:].split(16), strict=True)
        return models.rescale_flow(torch.cat([model(*batch)[-1] for batch in batches]), frames)

    flow = models.RaftFlow(copy.deepcopy(model), models.get_compute_dtype(), FAST.compiled)
    stock, fast = (
        functools.partial(measure_videos, x, pce_min.flow_metrics) for x in (estimate, flow)
    )
    return build_stage(stock, fast, clip, 1)


def build_depth_stage(full: bool, clip: ClipSpec) -> Contenders:
    model, processor = build_depth_anything(full)

    def estimate(frames: np.ndarray) -> Tensor:
        x = torch.from_numpy(frames).to(devices.get_device()).movedim(3, 1)
        batches = (processor(batch, return_tensors="pt") for batch in x.split(16))
        return torch.cat([model(**batch).predicted_depth for batch in batches])

    dtype = models.get_compute_dtype()
    depth = models.DepthEstimator(copy.deepcopy(model), processor, dtype, FAST.compiled)
    stock, fast = (
        functools.partial(measure_videos, x, pce_min.depth_metrics) for x in (estimate, depth)
    )
    return build_stage(stock, fast, clip, 1)


def build_scorer_stage(full: bool, clip: ClipSpec) -> Contenders:
    """No library has ViCLIP, so stock is our batched implementation in its authors' fp32."""

    def score(scorer: models.Scorer, prompts: Prompts) -> list[list[float]]:
        return [pce_min.semantic_score(scorer, videos, text, "whole") for text, videos in prompts]

    state, tokenizer = build_viclip_state(full), models.build_clip_tokenizer([])
    stock, fast = (
        functools.partial(score, models.Scorer(models.ViCLIP(state, dtype), tokenizer))
        for dtype in (torch.float32, models.get_compute_dtype())
    )
    return build_stage(stock, fast, clip, 4 if full else 1)


BUILDERS: dict[str, Callable[[bool, ClipSpec], Contenders]] = {
    "judge": build_judge_stage,
    "flow": build_flow_stage,
    "depth": build_depth_stage,
    "scorer": build_scorer_stage,
}
