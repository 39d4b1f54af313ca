"""Test the pretrained models' real classes with tiny weights, and X-CLIP and SmolVLM2 whole."""

import copy
import itertools
import os

import numpy as np
import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file

import pce_min
from experiments import bench_label
from psdpo_kit.core import hub
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.label import labeller, local_judge, models
from psdpo_kit.label.judges import SampledFrames

FRAMES = np.random.default_rng(0).integers(0, 255, (12, 64, 96, 3), np.uint8)
VIDEOS = [SampledFrames(frames, range(0, 16, 4), 16) for frames in np.split(FRAMES, 3)]


@pytest.fixture(autouse=True)
def select_cpu(monkeypatch):
    """These tolerances are fp32's. `make gpu-check` compares the models on a GPU."""
    monkeypatch.setattr("psdpo_kit.core.devices._selected", [torch.device("cpu")])


def download_or_skip(name):
    try:
        hub.download_model(name, ["config.json"])
    except UserError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    return name


@torch.no_grad()
def test_viclip_matches_transformers_clip(tmp_path):
    clip, time = tiny_models.clip_model(), torch.randn(1, 8, 128)
    scorer = models.load_scorer(str(tiny_models.save_as_viclip(clip, time, tmp_path)))
    ids = torch.tensor([scorer.tokenizer("A red ball").input_ids])
    assert ids[0, -2:].tolist() == [514, 516]  # The last merge and the end token.
    expected = torch.nn.functional.normalize(clip.get_text_features(ids).pooler_output)
    actual = scorer.embed_texts([scorer.tokenize("A red ball"), [1] * 30])[:1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

    vision, pixels = clip.vision_model, torch.randn(2, 8, 3, 224, 224)
    frames = vision.embeddings(pixels[1])
    tokens = torch.cat([frames[0, :1], *(frames[:, 1:] + time[0, :, None])])
    hidden = vision.encoder(inputs_embeds=vision.pre_layrnorm(tokens[None])).last_hidden_state
    expected = clip.visual_projection(vision.post_layernorm(hidden[0, 0]))
    torch.testing.assert_close(scorer.model.embed_videos(pixels)[1], expected, atol=1e-4, rtol=0)

    state = load_file(path := tmp_path / models.VICLIP_WEIGHTS)
    save_file({k: x.clone() for k, x in state.items() if "1.mlp.c_fc.bias" not in k}, path)
    with pytest.raises(UserError, match=r"could not load.*c_fc"):
        models.load_scorer(str(tmp_path))


def test_long_caption_is_scored_whole_unless_cut(scorer):
    model = models.load_scorer(str(scorer))
    for caption, count in ("whole", 2), ("cut", 1):
        prompts = ["ball " * 40 + end for end in "xy"]
        assert (
            len({pce_min.semantic_score(model, [FRAMES], x, caption)[0] for x in prompts}) == count
        )


def test_real_xclip_distinguishes_colours():
    model = models.load_scorer(download_or_skip("microsoft/xclip-base-patch32"))
    videos = [np.full((9, 64, 64, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 0, 255))]
    prompts = "a plain red screen", "a plain blue screen"
    scores = [pce_min.semantic_score(model, videos, prompt, "whole") for prompt in prompts]
    assert np.argmax(scores, 0).tolist() == [0, 1]


@torch.no_grad()
def test_batched_raft_matches_torchvision(monkeypatch):
    from torchvision.models import optical_flow

    model = optical_flow.raft_large().eval()
    weights = optical_flow.Raft_Large_Weights
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: model.state_dict())
    monkeypatch.setattr(models, "FLOW_SHORT_SIDE", 128)
    flow = models.load_flow_model("raft")
    flow.batcher.budget = 2
    resized = models.resize_for_flow(FRAMES[2:4], torch.device("cpu")).byte()
    expected = model(*weights.DEFAULT.transforms()(*resized.split(1)))[-1] / 2  # It ran at 2x.
    torch.testing.assert_close(flow(FRAMES[:4])[2:], expected, atol=0.01, rtol=0.01)


def test_depth_instability_is_zero_only_for_static_video(tmp_path):
    depth = models.load_depth_model(str(tiny_models.depth_anything(tmp_path)))
    assert pce_min.depth_metrics(depth(FRAMES[[0] * 18]))["depth instability"] < 1e-4
    assert pce_min.depth_metrics(depth(FRAMES))["depth instability"] > 1e-3


def test_fp16_metrics_are_within_2_percent(monkeypatch):
    monkeypatch.setattr(models, "FLOW_SHORT_SIDE", 128)
    torch.manual_seed(0)
    frames = np.stack([np.roll(FRAMES[0].repeat(2, 0).repeat(2, 1), x, 1) for x in range(3)])
    raft, (depth, processor) = (
        bench_label.build_raft(False),
        bench_label.build_depth_anything(False),
    )
    state, tokenizer = bench_label.build_viclip_state(False), models.build_clip_tokenizer([])
    results = []
    for dtype in torch.float32, torch.float16:
        flow = models.RaftFlow(copy.deepcopy(raft), dtype)(frames)
        maps = models.DepthEstimator(copy.deepcopy(depth), processor, dtype)(frames)
        assert flow.dtype == maps.dtype == torch.float32
        scorer = models.Scorer(models.ViCLIP(state, dtype), tokenizer)
        score = {"score": pce_min.semantic_score(scorer, [frames], "A ball.", "whole")[0]}
        results.append(pce_min.flow_metrics(flow) | pce_min.depth_metrics(maps) | score)
    assert results[1] != results[0] == pytest.approx(results[1], rel=0.02)


def test_batcher_shrinks_after_out_of_memory():
    def run(batch):
        if batch.stop - batch.start > limit:
            raise torch.OutOfMemoryError
        return list(range(10))[batch]

    batcher, limit = models.Batcher(20), 3
    assert batcher.map(run, 10, 2) == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    limit = 0
    with pytest.raises(torch.OutOfMemoryError):
        batcher.map(run, 10)


@pytest.fixture
def qwen():
    torch.manual_seed(0)
    return bench_label.RandomQwen("random", *bench_label.build_qwen(False))


def record_calls(module):
    """Return a list that gets the number of rows in each of the module's outputs."""
    counts = []
    module.register_forward_hook(lambda _, __, output: counts.append(output[..., 0].numel()))
    return counts


def assert_replies_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert dict(a.top_tokens[:6]) == pytest.approx(dict(b.top_tokens[:6]), abs=1e-5)


def test_qwen_prefill_matches_generate_in_any_batch(qwen):
    short = SampledFrames(FRAMES[:3], [0, 4, 8], 16)
    pairs = *itertools.permutations(VIDEOS, 2), (short, VIDEOS[0])
    questions = [["video", a, "<|video_pad|> physics", b, "which"] for a, b in pairs]
    questions += [["only words"], questions[0]]
    expected = [local_judge.LocalModel.predict(qwen, [question])[0] for question in questions]
    assert dict(expected[0].top_tokens) != pytest.approx(dict(expected[2].top_tokens), abs=1e-4)
    patches = record_calls(qwen.tower.patch_embed)
    assert_replies_close(qwen.predict(questions), expected)
    assert patches == [48] * 4
    qwen.prefill_batcher.budget = 1
    assert_replies_close(qwen.predict(questions), expected)
    assert len(qwen.predict([[FRAMES[0], "which"]])) == 1


def test_qwen_computes_shared_prefixes_once(qwen):
    questions = [["video", a, "video", b] for a, b in itertools.permutations(VIDEOS, 2)]
    tokens = record_calls(qwen.language_model.layers[0].mlp)
    qwen.predict(questions[:1])
    qwen.predict(questions)
    assert len(tokens) == 2 and tokens[1] < 0.75 * 6 * tokens[0]


@pytest.mark.parametrize("token, pass_count", [("**", 1), ("?", 2)])
def test_qwen_skips_leading_token(qwen, token, pass_count):
    def force_token(_, inputs, logits):
        """The first token is forced wherever the hidden state is the question's last."""
        is_first = torch.isclose(inputs[0], states[0][0], atol=1e-3).all(-1)
        logits[..., qwen.tokenizer.convert_tokens_to_ids(token)] += 99 * is_first

    states, questions = [], [["video", VIDEOS[0], "which"]]
    qwen.model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    unforced = qwen.predict(questions)
    qwen.model.lm_head.register_forward_hook(force_token)
    actual = qwen.predict(questions)
    assert len(states) == 1 + pass_count and actual != unforced
    assert_replies_close(actual, local_judge.LocalModel.predict(qwen, questions))


def test_generic_model_encodes_each_video_once(tmp_path):
    processor = (built := bench_label.build_qwen(False))[1]
    for part in built:
        part.save_pretrained(tmp_path)
    loaded = local_judge.load_local_model(str(tmp_path))
    assert loaded.processor.video_processor.cap_pixels_per_frame is False
    model = local_judge.LocalModel("random", built[0], processor)
    questions = [[a, "video", b] for a, b in itertools.permutations(VIDEOS, 2)]
    patches = record_calls(model.model.model.visual.patch_embed)
    replies = model.predict(questions)
    assert patches == [48] * 3  # A patch is two frames of 16x16 pixels.
    assert_replies_close(replies, local_judge.QwenModel("random", *built).predict(questions))


def test_benchmark_sides_agree(monkeypatch):
    monkeypatch.setattr(models, "FLOW_SHORT_SIDE", 128)
    monkeypatch.setattr(pce_min, "EVENT_TOKENS", 2)
    torch.manual_seed(0)
    for build_contenders in bench_label.BUILDERS.values():
        stock, fast = build_contenders(False, ClipSpec(2, 64, 64, 16)).values()
        torch.testing.assert_close(fast.run(), stock.run(), atol=1e-4, rtol=1e-3)


def test_golden_model_outputs(qwen, scorer, tmp_path):
    """If a value changes, raise its version too, so that stored results are recomputed."""
    frames = np.stack([np.roll(FRAMES[0], x, 1) for x in range(3)])
    depth = models.load_depth_model(str(tiny_models.depth_anything(tmp_path)))
    metrics = pce_min.flow_metrics(models.estimate_dis_flow(frames))
    metrics |= pce_min.depth_metrics(depth(frames))
    (answer,) = qwen.choose([["video", VIDEOS[0], "video", VIDEOS[1]]], "AB")
    del metrics["flow variance"]  # It is only noise here.
    actual = [labeller.JUDGE_VERSION, *metrics.values(), answer.probabilities[0]]
    assert actual == pytest.approx([1, 1.001, 0.0791, 0.3931], rel=0.01)
    scores = pce_min.semantic_score(models.load_scorer(str(scorer)), [FRAMES], "A ball.", "whole")
    assert [labeller.SCORER_VERSION, *scores] == pytest.approx([1, 0.3087], rel=0.01)


def test_real_smolvlm2_is_read_after_leading_space():
    model = local_judge.load_local_model(
        download_or_skip("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    )
    video = pce_min.VideoFeatures(SampledFrames(FRAMES[:2], [0, 16], 16), {})
    passes = record_calls(model.model.lm_head)
    assert 1 <= pce_min.rate_video(model, "A ball falls.", None, video) <= 5
    assert len(passes) == 2  # A space, and then the digit.
