"""Ask a vision-language model on a server that has OpenAI's chat API."""

import base64
import contextlib
import io
import math
import os
import re
import sys
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psdpo_kit.core.errors import UserError, require
from psdpo_kit.core.manifest import Record
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.label import judges
from psdpo_kit.label.judges import FatalError, NoAnswerError, Part, Question, Reply, SampledFrames

THINKING_TOKENS = 4096  # For a model that must think before it answers.
ANSWER_TOKENS = 4  # A leading token, the answer, and enough to tell "A." from "A ball".
TIMEOUT = "120"  # Seconds for a reply, unless PSDPO_JUDGE_TIMEOUT is set.
PROBE_QUESTION = "Is a coin toss more likely to give heads? Answer yes or no."


class RequestFormat(NamedTuple):
    """Servers differ in which of a request's fields they accept."""

    fields: dict[str, Any]
    limit_field: str = "max_tokens"
    thinking_tokens: int = 0


REQUEST_FORMATS = (  # The first one that gets a reply is used.
    RequestFormat({"temperature": 0, "logprobs": True, "top_logprobs": judges.TOP_TOKENS}),
    RequestFormat({"temperature": 0, "logprobs": True, "top_logprobs": 5}),  # Alibaba and Azure.
    RequestFormat({"temperature": 0}),  # Gemini.
    RequestFormat({"temperature": 0}, thinking_tokens=THINKING_TOKENS),
    RequestFormat({}, "max_completion_tokens", THINKING_TOKENS),  # OpenAI's reasoning models.
)
ALLOWED_HEADERS = {"host", "accept", "content-type", "content-length", "user-agent"}


def strip_credentials(url: str) -> str:
    """Return a URL without a user name, password or query, any of which may be secret."""
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def create_client(url: str) -> tuple[Any, list[str]]:
    """Return a client that sends OpenAI's account only to OpenAI, and the secrets that it holds."""
    import openai

    require(re.match("https?://", url), "--judge-url should be like http://localhost:8000/v1.")
    parts = urllib.parse.urlsplit(url)
    is_openai = strip_credentials(url).startswith("https://api.openai.com/")
    fallback = os.environ.get("OPENAI_API_KEY") if is_openai else None
    key = os.environ.get("PSDPO_JUDGE_KEY") or fallback or "none"
    login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
    basic = base64.b64encode(login.encode()).decode()
    query = dict(urllib.parse.parse_qsl(parts.query))

    def add_auth_header(request: Any) -> Any:
        # The client makes headers from several OPENAI_ variables in the environment.
        for header in set() if is_openai else set(request.headers) - ALLOWED_HEADERS:
            del request.headers[header]
        request.headers["Authorization"] = f"Basic {basic}" if parts.username else f"Bearer {key}"
        return request

    timeout = os.environ.get("PSDPO_JUDGE_TIMEOUT", TIMEOUT)
    require(re.fullmatch(r"\d*\.?\d+", timeout), "PSDPO_JUDGE_TIMEOUT is not a number of seconds.")
    # Over plain http, a proxy from the environment could read the key and the videos.
    http = openai.DefaultHttpxClient(auth=add_auth_header, trust_env=parts.scheme == "https")
    client = openai.OpenAI(
        base_url=strip_credentials(url),
        api_key=key,
        default_query=query,
        max_retries=3,
        timeout=float(timeout),
        http_client=http,
    )
    # A short key is a placeholder that ordinary words may contain.
    secrets = [key, basic, parts.password or "", *query.values()]
    return client, [secret for secret in secrets if len(secret) >= 8]


class RejectedError(NoAnswerError):
    """The server does not accept the request's fields or content."""


class ServerModel(judges.VisionLanguageModel):
    """Sends each video as timestamped images, which any server accepts."""

    threads = 8

    def __init__(self, name: str, url: str) -> None:
        self.client, self.secrets = create_client(url)
        self.requested_name = name
        try:
            self.request_format, reply, self.reply_name = self.find_request_format()
        except NoAnswerError as error:
            hint = f"Does --judge-url end in /v1, and is {name} the server's name for its model?"
            raise UserError(f"{error}\n{hint}") from None
        self.has_probabilities = len(reply.top_tokens) > 1
        self.listed_model = self.fetch_listed_model()
        self.name, self.root = self.listed_model or (self.reply_name or name, None)

    def get_identity(self) -> Record:
        return {"name": self.name, "root": self.root, "has_probabilities": self.has_probabilities}

    def find_request_format(self) -> tuple[RequestFormat, Reply, str | None]:
        """Return the first format that gets a reply, the reply, and the model that it names."""
        for request_format in REQUEST_FORMATS:
            for _ in range(3):  # A transient 400 must not select a format without probabilities.
                try:
                    reply, model = self.send_request(request_format, [PROBE_QUESTION], 8)
                except RejectedError as error:
                    problem = str(error)
                    continue
                if reply.text.strip() and "<think>" not in reply.text:
                    return request_format, reply, model
                problem = "the judge returns only reasoning or no text. Use an Instruct model."
                break
        raise NoAnswerError(problem)

    def fetch_listed_model(self) -> tuple[str, str | None] | None:
        """Return the model's name in /models, with the weights that vLLM gives as its root."""
        import openai

        roots = {}
        try:
            with contextlib.suppress(AttributeError, TypeError, ValueError):  # Another schema.
                roots = {x.id: getattr(x, "root", None) for x in self.client.models.list().data}
        except openai.OpenAIError as error:
            # The client has retried, and only these statuses mean that there is no such list.
            if getattr(error, "status_code", None) not in (401, 403, 404, 405, 501):
                cause = self.redact(str(error))[:200]
                message = f"the judge's server did not list its models: {cause}"
                raise NoAnswerError(message) from None
        name = self.reply_name or self.requested_name
        if name not in roots and len(roots) == 1:  # SGLang's replies repeat any requested name.
            (name,) = roots
        return (name, roots[name]) if name in roots else None

    def check(self, frame_count: int, clip: ClipSpec) -> None:
        """Require correct answers too, because a server may silently drop or reorder content."""
        require(
            all(self.probe_first_image(channel, frame_count, clip) for channel in (0, 2)),
            "in a test, the judge did not see the first image of a question. Its server may drop "
            "images that do not fit. Raise its context length (for Ollama, set "
            "OLLAMA_CONTEXT_LENGTH=32768), or lower --judge-frames.",
        )
        require(
            all(self.probe_labels(index, frame_count, clip) for index in (0, 1)),
            "in a test, the judge could not tell which images belong to Video A and to Video B. "
            "Its server may move all images before the text. For vLLM, pass "
            "--interleave-mm-strings.",
        )
        mode = "using the server's log-probabilities"
        if not self.has_probabilities:
            mode = "the server returns no log-probabilities, so its verdicts get confidence 0.5"
        print(f"Judge {self.name}: {mode}.", file=sys.stderr)  # stdout may be JSON.

    def probe_labels(self, index: int, frame_count: int, clip: ClipSpec) -> bool:
        """Put green images in video `index`, but in the other video's half of the question."""
        count = max(2, min(frame_count, clip.frames))
        background = [(128, 128, 128), (0, 0, 255)][index]
        frames = np.full((2 * count, clip.height, clip.width, 3), background, np.uint8)
        offset = count // 2
        split = count - offset if index else count + offset
        frames[min(split, count) : max(split, count)] = 0, 255, 0
        question = "Which of the two videos has green pictures?\nA. Video A\nB. Video B"
        return self.ask_probe(frames, split, clip.fps, question, "AB") == index

    def generate(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        replies = self.request_replies(questions, max_tokens)
        return [judges.SPECIAL_TOKEN.sub("", reply.text) for reply in replies]

    def predict(self, questions: Sequence[Question]) -> list[Reply]:
        return self.request_replies(questions, ANSWER_TOKENS)

    def request_replies(self, questions: Sequence[Question], max_tokens: int) -> list[Reply]:
        """Return the replies, once the server has confirmed that its model is unchanged."""
        responses = [self.send_request(self.request_format, x, max_tokens) for x in questions]
        checks: list[tuple[object, object]] = [(self.reply_name, name) for _, name in responses]
        if responses and self.listed_model:
            checks.append((self.listed_model, self.fetch_listed_model()))
        for before, now in checks:
            if before != now:
                raise FatalError(
                    f"the server's model was {before} and is now {now}. None of the new model's "
                    "verdicts was kept. Restore the first model and rerun to continue."
                )
        return [reply for reply, _ in responses]

    def send_request(
        self, request_format: RequestFormat, question: Question, max_tokens: int
    ) -> tuple[Reply, str | None]:
        """Return the reply, and the name of the model that the server says it is from."""
        import openai

        content = [item for part in question for item in build_content(part)]
        limit = {request_format.limit_field: request_format.thinking_tokens + max_tokens}
        try:
            response = self.client.chat.completions.create(
                model=self.requested_name,
                messages=[{"role": "user", "content": content}],
                **request_format.fields | limit,
            )
            choice = response.choices[0]
            text = choice.message.content or ""
            text = text.rpartition("</think>")[2] if request_format.thinking_tokens else text
            return Reply(read_top_tokens(choice.logprobs), self.redact(text)), response.model
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            cause = self.redact(str(error))[:300]
            raise RejectedError(f"the judge's server rejected the question: {cause}") from None
        except openai.APITimeoutError:
            hint = "PSDPO_JUDGE_TIMEOUT sets the timeout in seconds"
            raise NoAnswerError(f"the request to the judge's server timed out ({hint})") from None
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = self.redact(str(error))[:200]
            raise NoAnswerError(f"the judge's server gave no answer: {cause}") from None

    def redact(self, text: str) -> str:
        """Hide any key that the server has echoed."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


def read_top_tokens(logprobs: Any) -> list[tuple[str, float]]:
    """Return the tokens with a nonzero probability at the answer's position."""
    if not (steps := logprobs and logprobs.content):
        return []
    step = steps[judges.find_answer_index([step.token for step in steps])]
    top = list(step.top_logprobs or ())
    if top and step.token not in [option.token for option in top]:  # LMDeploy omits this one.
        top.append(step)
    return [(option.token, p) for option in top if (p := math.exp(option.logprob))]


def build_content(part: Part) -> list[dict[str, Any]]:
    """Return one part of a question in the format of OpenAI's chat API."""
    from PIL import Image

    if isinstance(part, str):
        return [{"type": "text", "text": part}]
    if isinstance(part, SampledFrames):
        content = []
        for index, frame in zip(part.indices, part.frames, strict=True):
            content += build_content(f"{index / part.fps:.1f} s:") + build_content(frame)
        return content
    Image.fromarray(part).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]
