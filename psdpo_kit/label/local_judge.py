"""Run a vision-language model in this process, with a prefill-only path for Qwen3-VL."""

import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from psdpo_kit.core import devices, hub
from psdpo_kit.core.errors import handle_load_errors
from psdpo_kit.label import judges
from psdpo_kit.label.judges import Question, Reply, SampledFrames, VisionLanguageModel
from psdpo_kit.label.models import DEVICE_LOCK, Batcher, compile_if

# cuDNN builds a plan for each sequence length, and decoding has a new length at every step.
DECODING_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def load_local_model(name: str, compiled: bool = False) -> "LocalModel":
    from transformers import AutoModelForImageTextToText, AutoProcessor

    device = devices.get_device()
    has_bf16 = device.type != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16")
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    with handle_load_errors(name):
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForImageTextToText.from_pretrained(
            name, dtype=dtype, device_map=device, **hub.NO_REMOTE_CODE
        )
    if model.config.model_type == "qwen3_vl":
        return QwenModel(name, model, processor, compiled)
    return LocalModel(name, model, processor)


def list_videos(questions: Sequence[Question]) -> list[SampledFrames]:
    return [part for parts in questions for part in parts if isinstance(part, SampledFrames)]


def build_video_options(videos: Sequence[SampledFrames]) -> dict[str, Any]:
    """By default, the processor would sample the frames again and time them at 24 fps."""
    metadata = [
        {"total_num_frames": indices[-1] + 1, "duration": (indices[-1] + 1) / fps}
        | {"fps": fps, "frames_indices": list(indices)}
        for _, indices, fps in videos
    ]
    return {"do_sample_frames": False, "video_metadata": metadata} if videos else {}


class LocalModel(VisionLanguageModel):
    """Any model that transformers can load, through its `generate`."""

    prompt_batch_size = 64

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        self.name, self.model, self.processor = name, model, processor
        self.tokenizer = processor.tokenizer
        self.tokenizer.padding_side = "left"
        if hasattr(getattr(processor, "video_processor", None), "cap_pixels_per_frame"):
            processor.video_processor.cap_pixels_per_frame = False  # The default is due to change.
        self.added_tokens = list(self.tokenizer.get_added_vocab())
        self.batcher = Batcher(64)  # In video frames. A question without videos counts as one.

    def build_conversation(self, question: Question) -> list[dict[str, Any]]:
        content: list[dict[str, Any]] = []
        for part in question:
            if isinstance(part, SampledFrames):
                content.append({"type": "video", "video": part.frames})
            elif isinstance(part, str):
                for token in self.added_tokens:  # A special token's name in a prompt stays text.
                    part = part.replace(token, " ".join(token))
                content.append({"type": "text", "text": part})
            else:
                content.append({"type": "image", "image": part})
        return [{"role": "user", "content": content}]

    @contextlib.contextmanager
    def cache_vision_tower(self, questions: Sequence[Question], cache: dict) -> Iterator[None]:
        """Encode each video once. The tower's inputs split evenly if all media have one shape."""
        tower, videos = self.model.get_encoder("image"), list_videos(questions)
        forward = tower.forward

        def encode(*args: Any, **kwargs: Any) -> Any:
            if any(len(x) % len(videos) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)):
                return forward(*args, **kwargs)
            for index, video in enumerate(videos):
                if id(video) not in cache:
                    select = functools.partial(lambda i, x: x.chunk(len(videos))[i], index)
                    video_args, video_kwargs = tree_map_only(Tensor, select, (args, kwargs))
                    cache[id(video)] = forward(*video_args, **video_kwargs)
            return tree_map(lambda *x: torch.cat(x), *(cache[id(video)] for video in videos))

        has_image = any(isinstance(part, np.ndarray) for parts in questions for part in parts)
        if tower is not self.model and not has_image and len({x.frames.shape for x in videos}) == 1:
            tower.forward = encode
        try:
            yield
        finally:
            vars(tower).pop("forward", None)

    def run_generate(
        self, questions: Sequence[Question], **options: Any
    ) -> list[tuple[Tensor, Any]]:
        """Return each question's new tokens, and any logits that `options` request."""
        tower_cache: dict[int, Any] = {}

        def run_batch(indices: slice) -> list[tuple[Tensor, Any]]:
            batch = questions[indices]
            inputs = self.processor.apply_chat_template(
                [self.build_conversation(question) for question in batch],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"padding": True} | build_video_options(list_videos(batch)),
            ).to(self.model.device, self.model.dtype)
            with self.cache_vision_tower(batch, tower_cache), sdpa_kernel(DECODING_BACKENDS):
                output = self.model.generate(
                    **inputs, do_sample=False, return_dict_in_generate=True, **options
                )
            tokens = output.sequences[:, inputs["input_ids"].shape[1] :].cpu()
            return [(row, [x[i] for x in output.logits or ()]) for i, row in enumerate(tokens)]

        videos = [list_videos([question]) for question in questions]
        cost = max((sum(len(video.frames) for video in x) for x in videos), default=0)
        batches = self.batcher.map(run_batch, len(questions), max(1, cost))
        return list(itertools.chain.from_iterable(batches))

    def generate(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        outputs = self.run_generate(questions, max_new_tokens=max_tokens)
        return [self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens, _ in outputs]

    def decode_tokens(self, ids: Tensor) -> list[str]:
        return [self.tokenizer.decode([token]) for token in ids.tolist()]

    def build_reply(self, logits: Tensor) -> Reply:
        top = logits.float().softmax(0).topk(min(judges.TOP_TOKENS, len(logits)))
        tokens = self.decode_tokens(top.indices)
        return Reply(list(zip(tokens, top.values.tolist(), strict=True)), tokens[0])

    def predict(self, questions: Sequence[Question]) -> list[Reply]:
        def has_answered(ids: Tensor, *_: object, **__: object) -> Tensor:
            words = map(judges.extract_word, self.decode_tokens(ids[:, -1]))
            return torch.tensor([bool(word) for word in words], device=ids.device)

        options = {"max_new_tokens": 3, "output_logits": True, "stopping_criteria": [has_answered]}
        return [
            self.build_reply(logits[judges.find_answer_index(self.decode_tokens(tokens))])
            for tokens, logits in self.run_generate(questions, **options)
        ]


# Qwen3-VL -----------------------------------------------------------------------------------------


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x (N, heads, D) by angles (N, D)."""
    first, second = x.chunk(2, -1)
    return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)


def run_vision_block(block: Any, x: Tensor, steps: int, cos: Tensor, sin: Tensor) -> Tensor:
    """Attend within each of a video's `steps` in one call. transformers makes one for each."""
    q, k, v = block.attn.qkv(block.norm1(x)).unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
    qkv = apply_rope(q, cos, sin), apply_rope(k, cos, sin), v.contiguous()
    q, k, v = (y.unflatten(0, (steps, -1)).transpose(1, 2) for y in qkv)
    attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    x = x + block.attn.proj(attended.reshape(x.shape))
    return x + block.mlp(block.norm2(x))


def compute_qkv(layer: Any, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attention, x = layer.self_attn, layer.input_layernorm(x)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (project(x).unflatten(1, (-1, attention.head_dim)) for project in projections)
    return apply_rope(attention.q_norm(q), cos, sin), apply_rope(attention.k_norm(k), cos, sin), v


def compute_layer_output(layer: Any, x: Tensor, attended: Tensor) -> Tensor:
    x = x + layer.self_attn.o_proj(attended)
    return x + layer.mlp(layer.post_attention_layernorm(x))


class EncodedVideo(NamedTuple):
    placeholder: str  # Its timestamps, with one video token for each step of two frames.
    token_ids: np.ndarray  # (steps, h * w). They continue the vocabulary's, and index the features.
    positions: np.ndarray  # (3, h * w): time, row and column within a step.
    features: Tensor  # (levels, tokens, D): the embeddings, then DeepStack's residuals.


def merge_prefixes(sequences: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Give the tokens of sorted sequences (L,) their nodes in a prefix tree.

    Returns each position's node (B, padded length), and each node's flat index into that array.
    """
    length = -(-max(map(len, sequences)) // 128) * 128  # Few lengths need few cuDNN plans.
    nodes = np.zeros((len(sequences), length), np.int64)
    sources: list[np.ndarray] = []
    for row, (previous, ids) in enumerate(itertools.pairwise([np.empty(0), *sequences])):
        overlap = min(len(previous), len(ids))
        shared = int(np.cumprod(previous[:overlap] == ids[:overlap]).sum())
        nodes[row, :shared] = nodes[row - 1, :shared]
        nodes[row, shared : len(ids)] = sum(map(len, sources)) + np.arange(len(ids) - shared)
        sources.append(row * length + np.arange(shared, len(ids)))
    return nodes, np.concatenate(sources)


class QwenModel(LocalModel):
    """Answers with prefill alone, and computes a prefix that questions share only once.

    The 12 questions about four videos start in only four ways, so a third of their tokens are
    duplicates. The linear layers run on the distinct tokens. Attention runs on the whole questions,
    padded on the right, so it needs no mask and keeps the fused causal kernel.
    """

    def __init__(self, name: str, model: Any, processor: Any, compiled: bool = False) -> None:
        super().__init__(name, model, processor)
        self.language_model = model.model.language_model
        self.vocab_size = self.language_model.embed_tokens.num_embeddings
        self.bold_id = self.tokenizer.encode("**", add_special_tokens=False)[-1]
        self.compute_qkv = compile_if(compiled, compute_qkv, dynamic=True)
        self.compute_layer_output = compile_if(compiled, compute_layer_output, dynamic=True)
        self.prefill_batcher = Batcher(48_000)  # In tokens.

        visual = model.model.visual  # Its copy shares the weights, and takes one video at a time.
        self.tower = copy.deepcopy(visual, {id(weight): weight for weight in visual.parameters()})
        conv, run_block = visual.patch_embed.proj, compile_if(compiled, run_vision_block)
        self.tower.patch_embed.forward = lambda x: F.linear(x, conv.weight.flatten(1), conv.bias)
        for block, original in zip(self.tower.blocks, visual.blocks, strict=True):
            block.forward = lambda x, cu_seqlens, position_embeddings, layer=original, **_: (
                run_block(layer, x, len(cu_seqlens) - 1, *position_embeddings)
            )

    def encode_video(self, video: SampledFrames, first_id: int) -> EncodedVideo:
        frames = torch.from_numpy(video.frames).to(self.model.device).movedim(3, 1)
        options = build_video_options([video]) | {"input_data_format": "channels_first"}
        inputs = self.processor.video_processor(
            [frames], return_metadata=True, return_tensors="pt", **options
        )
        pixels, grid = inputs["pixel_values_videos"], inputs["video_grid_thw"]
        output = self.tower(pixels.to(self.model.dtype), grid.to(pixels.device), return_dict=True)
        features = torch.stack([output.pooler_output, *output.deepstack_features])
        token, text = self.processor.video_token, self.processor.replace_video_token(inputs, 0)
        steps, height, width = grid[0].tolist()
        merge = self.tower.spatial_merge_size
        return EncodedVideo(
            re.sub(f"(?:{re.escape(token)})+", token, text),
            first_id + np.arange(features.shape[1]).reshape(steps, -1),
            np.indices((1, height // merge, width // merge)).reshape(3, -1),
            features,
        )

    def tokenize(self, question: Question, videos: Sequence[EncodedVideo]) -> np.ndarray:
        """Return (4, L): token ids and rotary positions. One token is appended, which is "**"."""
        conversation = self.build_conversation(question)
        text = self.processor.apply_chat_template(conversation, add_generation_prompt=True)
        placeholders = [video.placeholder for video in videos]
        (text,), _ = self.processor.get_text_with_replacements([text], [], placeholders)
        ids = [*self.tokenizer.encode(text, add_special_tokens=False), self.bold_id]
        steps = ((step, video.positions) for video in videos for step in video.token_ids)
        spans, start = [], 0
        for is_video, group in itertools.groupby(ids, self.processor.video_token_id.__eq__):
            if is_video:
                span, positions = next(steps)
            else:
                span = np.array(list(group))
                positions = np.indices(span.shape).repeat(3, 0)
            spans.append(np.vstack([span, start + positions]))
            start += int(positions.max()) + 1
        return np.hstack(spans)

    def prefill_batch(self, sequences: Sequence[np.ndarray], features: Tensor | None) -> Tensor:
        """Return the logits (B, 2, V) at the last two positions of sorted sequences (4, L)."""
        nodes, sources = merge_prefixes([sequence[0] for sequence in sequences])
        padded = [np.pad(x, ((0, 0), (0, nodes.shape[1] - x.shape[1]))) for x in sequences]
        tokens = np.hstack(padded)[:, sources]
        last = [row[x.shape[1] - 2 : x.shape[1]] for row, x in zip(nodes, sequences, strict=True)]
        visual_indices = np.flatnonzero(tokens[0] >= self.vocab_size)
        arrays = tokens, nodes.ravel(), sources, np.ravel(last), visual_indices
        tensors = (torch.from_numpy(array).to(self.model.device) for array in arrays)
        inputs, gather, scatter, outputs, visual = tensors

        x = self.language_model.embed_tokens(inputs[0].clamp(max=self.vocab_size - 1))
        levels = [] if features is None else list(features)
        feature_rows = inputs[0, visual] - self.vocab_size
        if levels:
            x[visual] = levels.pop(0)[feature_rows]
        cos, sin = (y[0] for y in self.language_model.rotary_emb(x, inputs[1:, None]))

        def expand_prefixes(x: Tensor) -> Tensor:
            """Convert the tree's nodes (N, heads, d) to whole questions (B, heads, L, d)."""
            expanded = x.flatten(1).index_select(0, gather)
            return expanded.view(*nodes.shape, *x.shape[1:]).transpose(1, 2)

        def attend(layer: Any, x: Tensor, rows: Tensor) -> Tensor:
            q, k, v = map(expand_prefixes, self.compute_qkv(layer, x, cos, sin))
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return y.transpose(1, 2).reshape(nodes.size, -1).index_select(0, rows)

        *layers, last_layer = self.language_model.layers
        for layer in layers:
            x = self.compute_layer_output(layer, x, attend(layer, x, scatter))
            if levels:
                x[visual] += levels.pop(0)[feature_rows]
        x = compute_layer_output(last_layer, x[outputs], attend(last_layer, x, scatter[outputs]))
        logits: Tensor = self.model.lm_head(self.language_model.norm(x))
        return logits.unflatten(0, (-1, 2))

    def prefill(self, sequences: Sequence[np.ndarray], features: Tensor | None) -> Tensor:
        order = sorted(range(len(sequences)), key=lambda index: sequences[index][0].tobytes())
        batches = self.prefill_batcher.map(
            lambda batch: self.prefill_batch([sequences[i] for i in order[batch]], features),
            len(sequences),
            max(sequence.shape[1] for sequence in sequences),
        )
        return torch.cat(batches)[np.argsort(order).tolist()]

    def predict(self, questions: Sequence[Question]) -> list[Reply]:
        if not questions or any(isinstance(x, np.ndarray) for parts in questions for x in parts):
            return super().predict(questions)
        with DEVICE_LOCK, torch.no_grad():
            videos: dict[int, EncodedVideo] = {}
            for video in list_videos(questions):
                if id(video) not in videos:
                    first_id = self.vocab_size + sum(x.token_ids.size for x in videos.values())
                    videos[id(video)] = self.encode_video(video, first_id)
            features = torch.cat([x.features for x in videos.values()], 1) if videos else None
            sequences = [
                self.tokenize(question, [videos[id(video)] for video in list_videos([question])])
                for question in questions
            ]
            del videos
            logits = self.prefill(sequences, features)
            # A reply that starts with "**" is read at the appended token. One that starts with any
            # other non-word token takes a second pass, with that token appended instead.
            first_ids = logits[:, 0].argmax(1).cpu()
            offsets = [int(not judges.extract_word(x)) for x in self.decode_tokens(first_ids)]
            if retries := [i for i, x in enumerate(first_ids) if offsets[i] and x != self.bold_id]:
                for index in retries:
                    sequences[index][0, -1] = first_ids[index]
                logits[retries] = self.prefill([sequences[index] for index in retries], features)
            return [self.build_reply(x[offset]) for x, offset in zip(logits, offsets, strict=True)]
