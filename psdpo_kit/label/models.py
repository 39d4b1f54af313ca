"""The pretrained flow, depth and video-text models. Frames are uint8 (T, H, W, 3).

On CUDA, matrix products and convolutions run in fp16. Residual streams, flow coordinates and
outputs stay in fp32.
"""

import gzip
import html
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from psdpo_kit.core import devices, hub, provenance, storage
from psdpo_kit.core.errors import handle_load_errors

DEFAULT_DEPTH = "LiheYoung/depth-anything-base-hf"  # The paper's version. It is Apache-2.0.
DEFAULT_SCORER = "OpenGVLab/ViCLIP-L-14-hf"
FLOW_SHORT_SIDE = 256  # RAFT's memory is quadratic in the pixel count.
VICLIP_WEIGHTS, VICLIP_MERGES = "model.safetensors", "bpe_simple_vocab_16e6.txt.gz"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # Both scorers use ImageNet's statistics.
DEVICE_LOCK = threading.RLock()  # One model runs at a time, so their peak memory does not add up.

type Estimator = Callable[[np.ndarray], Tensor]


def get_compute_dtype() -> torch.dtype:
    return torch.float16 if devices.get_device().type == "cuda" else torch.float32


def autocast(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(devices.get_device().type, torch.float16, enabled=dtype == torch.float16)


def compile_if[F: Callable](enabled: bool, function: F, dynamic: bool | None = None) -> F:
    return torch.compile(function, dynamic=dynamic) if enabled else function  # type: ignore[return-value]


class Batcher:
    """Splits work into equal batches within a budget, which halves when memory runs out."""

    def __init__(self, budget: int) -> None:
        self.budget = budget

    def map[T](self, function: Callable[[slice], T], count: int, item_cost: int = 1) -> list[T]:
        """Return function(slice) for consecutive slices of range(count)."""
        results, start = [], 0
        with DEVICE_LOCK, torch.no_grad():
            while remaining := count - start:
                batch_count = math.ceil(remaining / max(1, self.budget // item_cost))
                size = math.ceil(remaining / batch_count)
                try:
                    results.append(function(slice(start, start + size)))
                    start += size
                except torch.OutOfMemoryError:
                    if size == 1:
                        raise
                    self.budget = size // 2 * item_cost
        return results


def resize_frames(
    frames: np.ndarray, size: Sequence[int], mode: str, device: torch.device
) -> Tensor:
    """Return float (T, 3, *size) with whole values from 0 to 255. Only the CPU resizes uint8."""
    x = torch.from_numpy(frames).to(device).movedim(3, 1)
    x = F.interpolate(x if x.is_cpu else x.float(), tuple(size), mode=mode, antialias=True)
    return x.float().round().clamp(0, 255)


# Optical flow -------------------------------------------------------------------------------------


def resize_for_flow(frames: np.ndarray, device: torch.device) -> Tensor:
    sides = frames.shape[1:3]
    size = [8 * round(side * FLOW_SHORT_SIDE / min(sides) / 8) for side in sides]
    return resize_frames(frames, size, "bilinear", device)


def rescale_flow(flow: Tensor, frames: np.ndarray) -> Tensor:
    """Convert flow (T - 1, 2, h, w) from the resized frames' pixels to the original frames'."""
    scale = [frames.shape[2] / flow.shape[3], frames.shape[1] / flow.shape[2]]
    return flow * flow.new_tensor(scale).view(2, 1, 1)


def refine_flow(
    update_block: Any, pyramid: list[Tensor], context: Tensor, hidden: Tensor, flow: Tensor
) -> tuple[Tensor, Tensor]:
    """Run one of RAFT's iterations. `flow` is fp32 (B, h, w, 2)."""
    height, width = flow.shape[1:3]
    rows, columns, steps = (torch.arange(n, device=flow.device) for n in (height, width, 9))
    centres = flow + torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1) - 4
    samples = []
    for level, volume in enumerate(pyramid):
        x, y = (centres.reshape(-1, 1, 1, 2) / 2**level + window).unbind(-1)
        grid = torch.stack([x / (volume.shape[3] - 1), y / (volume.shape[2] - 1)], -1) * 2 - 1
        # F.grid_sample would call cuDNN, which rejects large batches. 0, 0 is bilinear with zeros.
        sample = torch.grid_sampler_2d(volume, grid, 0, 0, True)
        samples.append(sample.reshape(-1, height, width, 81).to(hidden.dtype))
    inputs = torch.cat(samples, -1), flow.to(hidden.dtype)
    hidden, delta = update_block(hidden, context, *(x.movedim(3, 1) for x in inputs))
    return hidden, flow + delta.movedim(1, 3)


class RaftFlow:
    """torchvision's RAFT, but each frame is encoded once and only the last flow is upsampled."""

    def __init__(self, model: Any, dtype: torch.dtype, compiled: bool = False) -> None:
        self.model = model.eval().requires_grad_(False)
        self.model.to(devices.get_device(), dtype, memory_format=torch.channels_last)
        self.dtype = dtype
        self.encode = compile_if(compiled, self.encode_frames)
        self.refine = compile_if(compiled, refine_flow)
        self.batcher = Batcher(40 if devices.get_device().type == "cuda" else 4)  # In frame pairs.

    def __call__(self, frames: np.ndarray) -> Tensor:
        flows = self.batcher.map(
            lambda pairs: self.estimate(frames[pairs.start : pairs.stop + 1]), len(frames) - 1
        )
        return rescale_flow(torch.cat(flows), frames)

    def encode_frames(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, context = self.model.context_encoder(x[:-1]).chunk(2, 1)
        return self.model.feature_encoder(x), hidden.tanh(), context.relu()

    def estimate(self, frames: np.ndarray) -> Tensor:
        from torchvision.models.optical_flow._utils import upsample_flow

        x = resize_for_flow(frames, devices.get_device()) / 127.5 - 1
        features, hidden, context = self.encode(x.to(self.dtype, memory_format=torch.channels_last))
        channels, height, width = features.shape[1:]
        features = features.flatten(2) / channels**0.25  # Scaling first avoids overflow in fp16.
        pyramid = [(features[:-1].mT @ features[1:]).float().view(-1, 1, height, width)]
        for _ in range(3):
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))
        flow = x.new_zeros(len(hidden), height, width, 2)
        for _ in range(12):
            hidden, flow = self.refine(self.model.update_block, pyramid, context, hidden, flow)
        del pyramid
        mask = self.model.mask_predictor(hidden).float().contiguous()
        upsampled: Tensor = upsample_flow(flow.movedim(3, 1).contiguous(), mask)
        return upsampled


def estimate_dis_flow(frames: np.ndarray) -> Tensor:
    """Return the optical flow by OpenCV's DIS, which needs no GPU."""
    import cv2

    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    resized = resize_for_flow(frames, torch.device("cpu")).byte().movedim(1, 3).numpy()
    grey = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in resized]
    fields = [estimator.calc(a, b, None) for a, b in itertools.pairwise(grey)]  # type: ignore[call-overload]
    return rescale_flow(torch.from_numpy(np.stack(fields)).movedim(3, 1), frames)


def load_flow_model(name: str, compiled: bool = False) -> Estimator | None:
    """Return a function from frames to their flow (T - 1, 2, h, w), in the frames' pixels."""
    if name != "raft":
        return estimate_dis_flow if name == "dis" else None
    from torchvision.models import optical_flow

    model = optical_flow.raft_large()
    with handle_load_errors("RAFT"):
        weights = optical_flow.Raft_Large_Weights.C_T_SKHT_V2
        model.load_state_dict(weights.get_state_dict(check_hash=True, weights_only=True))
    return RaftFlow(model, get_compute_dtype(), compiled)


# Depth --------------------------------------------------------------------------------------------


class DepthEstimator:
    """Returns relative inverse depth (T, h, w). Each frame has an arbitrary scale and shift."""

    def __init__(self, model: Any, processor: Any, dtype: torch.dtype, compiled: bool = False):
        self.model = model.eval().requires_grad_(False)
        self.model.to(devices.get_device(), memory_format=torch.channels_last)
        self.processor, self.dtype = processor, dtype
        # Eq. 13 subtracts similar maps, which rounding to fp16 would bias. This layer is 1x1.
        last = model.head.conv3
        last.forward = lambda x: (x * last.weight).sum(1, keepdim=True) + last.bias
        for layer in model.backbone.encoder.layer:
            layer.forward = compile_if(compiled, layer.forward)
        pixels_per_batch = 2**22 if devices.get_device().type == "cuda" else 2**20
        self.batcher = Batcher(pixels_per_batch)

    def __call__(self, frames: np.ndarray) -> Tensor:
        def estimate(batch: slice) -> Tensor:
            pixels = self.preprocess(frames[batch])
            with autocast(self.dtype):
                depth: Tensor = self.model(pixels).predicted_depth
            return depth

        pixel_count = self.preprocess(frames[:1])[0, 0].numel()
        return torch.cat(self.batcher.map(estimate, len(frames), pixel_count))

    def preprocess(self, frames: np.ndarray) -> Tensor:
        x = torch.from_numpy(frames).to(devices.get_device()).movedim(3, 1)
        pixels: Tensor = self.processor(x, return_tensors="pt").pixel_values
        return pixels


def load_depth_model(name: str, compiled: bool = False) -> Estimator | None:
    if name == "none":
        return None
    from transformers import AutoImageProcessor, AutoModelForDepthEstimation

    with handle_load_errors(name):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForDepthEstimation.from_pretrained(
            name, dtype=torch.float32, **hub.NO_REMOTE_CODE
        )
        if model.config.model_type != "depth_anything":
            raise ValueError("it is not a Depth Anything model")
    return DepthEstimator(model, processor, get_compute_dtype(), compiled)


# The scorer ---------------------------------------------------------------------------------------


class ViCLIP:
    """Runs ViCLIP from its official weights, without its remote code.

    It is CLIP, except that all 8 frames' patches form one sequence and each frame has an embedding.
    """

    frame_count, side = 8, 224

    def __init__(self, state: dict[str, Tensor], dtype: torch.dtype) -> None:
        self.state = {}
        for key, weight in state.items():
            is_linear = ".attn." in key or ".mlp." in key
            self.state[key] = weight.to(devices.get_device(), dtype if is_linear else torch.float32)
        self.max_positions = len(state["text_encoder.positional_embedding"])

    def normalize(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self.state[f"{name}.weight"], self.state[f"{name}.bias"]
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    def project(self, x: Tensor, prefix: str) -> Tensor:
        weight = self.state[f"{prefix}weight"]
        return F.linear(x.to(weight.dtype), weight, self.state[f"{prefix}bias"])

    def run_blocks(self, x: Tensor, tower: str, is_causal: bool) -> Tensor:
        prefix = f"{tower}.transformer.resblocks."
        for index in range(len({key.split(".")[3] for key in self.state if prefix in key})):
            block = f"{prefix}{index}"
            qkv = self.project(self.normalize(x, f"{block}.ln_1"), f"{block}.attn.in_proj_")
            q, k, v = qkv.unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
            x = x + self.project(y.transpose(1, 2).flatten(2), f"{block}.attn.out_proj.")
            y = self.project(self.normalize(x, f"{block}.ln_2"), f"{block}.mlp.c_fc.")
            x = x + self.project(y * torch.sigmoid(1.702 * y), f"{block}.mlp.c_proj.")
        return x

    def embed_videos(self, pixels: Tensor) -> Tensor:
        """Return the embeddings (B, D) of normalised frames (B, 8, 3, 224, 224)."""
        kernel = self.state["vision_encoder.conv1.weight"][:, :, 0]
        space = self.state["vision_encoder.positional_embedding"]
        time = self.state["vision_encoder.temporal_positional_embedding"][0, :, None]
        patches = F.conv2d(pixels.flatten(0, 1), kernel, stride=kernel.shape[-1]).flatten(2).mT
        patches = patches.unflatten(0, pixels.shape[:2]) + space[1:] + time
        class_token = self.state["vision_encoder.class_embedding"] + space[0]
        x = torch.cat([class_token.expand(len(pixels), 1, -1), patches.flatten(1, 2)], 1)
        x = self.run_blocks(self.normalize(x, "vision_encoder.ln_pre"), "vision_encoder", False)
        return self.normalize(x[:, 0], "vision_encoder.ln_post") @ self.state["vision_encoder.proj"]

    def embed_texts(self, ids: Tensor) -> Tensor:
        """Return the embeddings (B, D) of tokens (B, S), at the end token, whose id is highest."""
        x = self.state["text_encoder.token_embedding.weight"][ids]
        x = x + self.state["text_encoder.positional_embedding"][: ids.shape[1]]
        x = self.run_blocks(x, "text_encoder", True)[torch.arange(len(ids)), ids.argmax(1)]
        x = self.normalize(x, "text_encoder.ln_final")
        return x @ self.state["text_encoder.text_projection"]


class XCLIP:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model.to(devices.get_device()), dtype
        self.frame_count = model.config.vision_config.num_frames
        self.side = model.config.vision_config.image_size
        self.max_positions = model.config.text_config.max_position_embeddings

    def embed_videos(self, pixels: Tensor) -> Any:
        with autocast(self.dtype):
            return self.model.get_video_features(pixels).pooler_output.float()

    def embed_texts(self, ids: Tensor) -> Any:
        return self.model.get_text_features(ids).pooler_output


class Scorer:
    """A video-text model, which reads at most `max_tokens` tokens of text at once."""

    def __init__(self, model: ViCLIP | XCLIP, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.max_tokens = model.max_positions - 2  # Without the start and end tokens.
        self.batcher = Batcher(8)  # In videos.

    def tokenize(self, prompt: str) -> list[int]:
        """Clean a prompt as CLIP does, and return its tokens without the start and end tokens."""
        import ftfy

        text = html.unescape(html.unescape(ftfy.fix_text(prompt)))
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        with DEVICE_LOCK:  # The tokenizer is not thread-safe.
            return list(self.tokenizer(text, **options).input_ids)

    def embed_texts(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Return unit-length embeddings (N, D). Attention is causal, so padding has no effect."""
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        rows = [[start, *text, *[end] * (self.max_tokens + 1 - len(text))] for text in texts]
        with DEVICE_LOCK, torch.no_grad():
            ids = torch.tensor(rows, device=devices.get_device())
            return F.normalize(self.model.embed_texts(ids), dim=1)

    def embed_videos(self, videos: Sequence[np.ndarray]) -> Tensor:
        """Return unit-length embeddings (N, D).

        As ViCLIP's authors do, this takes the middle frame of each of several equal segments, and
        resizes it to a square without cropping.
        """
        count, size = self.model.frame_count, [self.model.side] * 2
        sampled = [x[((np.arange(count) + 0.5) * len(x) / count).astype(int)] for x in videos]

        def embed(batch: slice) -> Tensor:
            device = devices.get_device()
            x = torch.stack([resize_frames(x, size, "bicubic", device) for x in sampled[batch]])
            mean, std = x.new_tensor([MEAN, STD])[..., None, None]
            return F.normalize(self.model.embed_videos((x / 255 - mean) / std), dim=1)

        return torch.cat(self.batcher.map(embed, len(videos)))


def build_clip_tokenizer(merges: Sequence[tuple[str, ...]]) -> Any:
    """CLIP's whole vocabulary follows from its list of merges."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    words += ["<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=merges)


def load_scorer(name: str) -> Scorer:
    directory = hub.download_model(name, ["*.json", "merges.txt", VICLIP_WEIGHTS, VICLIP_MERGES])
    with handle_load_errors(name):
        if (directory / VICLIP_MERGES).exists():
            lines = gzip.decompress((directory / VICLIP_MERGES).read_bytes()).decode().splitlines()
            tokenizer = build_clip_tokenizer([tuple(line.split()) for line in lines[1:48895]])
            viclip = ViCLIP(load_file(directory / VICLIP_WEIGHTS), get_compute_dtype())
            scorer = Scorer(viclip, tokenizer)
            scorer.embed_texts([[]])  # These raise KeyError if a weight is missing.
            scorer.embed_videos([np.zeros((1, 8, 8, 3), np.uint8)])
            return scorer
        from transformers import CLIPTokenizer, XCLIPModel

        if storage.read_json(directory / "config.json").get("model_type") != "xclip":
            raise ValueError("it is neither ViCLIP nor X-CLIP")
        model = XCLIPModel.from_pretrained(directory, **hub.NO_REMOTE_CODE)
        return Scorer(XCLIP(model, get_compute_dtype()), CLIPTokenizer.from_pretrained(directory))


def hash_scorer(name: str) -> str:
    """Identify a scorer by its files. ViCLIP's tokenizer is in a file that other models lack."""
    merges = hub.download_model(name, [VICLIP_MERGES]) / VICLIP_MERGES
    digests = hub.hash_model(name), merges.exists() and provenance.hash_file(merges)
    return provenance.hash_values(*digests)
