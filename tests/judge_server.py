"""Run an OpenAI-compatible server on loopback, whose answers are a function of the request."""

import base64
import contextlib
import http.server
import io
import json
import math
import threading

import numpy as np
from PIL import Image


def prefer_brighter(text, images):
    """Prefer the brighter video, say yes to everything, and expect much motion."""
    if "Which video" in text:
        a, b = (half.mean() for half in np.array_split(np.array(images), 2))
        return {"C": 0.9, "A": 0.1} if abs(a - b) < 10 else {"AB"[int(b > a)]: 0.9, "C": 0.1}
    if "Rate it" in text:
        return {"3": 0.9, "4": 0.1}
    return {"Yes": 0.9, "No": 0.1} if "yes or no" in text else {"B": 0.9, "A": 0.1}


def answer_probe(text, images):
    """Answer the start-up probes: which video has green images, or the first image's colour."""
    if "has green" in text:
        index = next(i for i, x in enumerate(images) if np.mean(x, (0, 1))[1] > 200)
        return "AB"[index >= text.partition("Video B:")[0].count(" s:")]
    colour = np.mean(images[0], (0, 1))
    return "ABC"[colour.argmax()] if np.ptp(colour) > 50 else "D"


def build_choice(answer, request):
    """Return a reply from plain text, from first-token probabilities, or from both in a tuple."""
    if isinstance(answer, str):
        return {"message": {"content": answer}}
    if isinstance(answer, dict):
        answer = answer, max(answer, key=answer.get) + ". <b>It floats.</b>"
    probabilities, text = answer
    top = [{"token": token, "logprob": math.log(p)} for token, p in probabilities.items()]
    steps = [{"token": max(probabilities, key=probabilities.get), "top_logprobs": top}]
    if steps[0]["token"].isdigit():  # SmolVLM2 puts a space before a digit.
        steps.insert(0, {"token": " ", "top_logprobs": [{"token": " ", "logprob": 0}]})
    logprobs = {"content": steps} if request.get("logprobs") else None
    return {"message": {"content": text}, "logprobs": logprobs}


@contextlib.contextmanager
def serving():
    """Yield a running server. Its `requests` lists the text of every request.

    Its `answer(text, brightnesses)` returns what `build_choice` takes, or an HTTP status. Its
    `check(text, images)` answers the start-up check, and `quirk(request)` may answer before both.
    Its replies name its `model`, or else the requested one, and /models gives its `listed`.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(server.get_list_status(), {"data": server.listed})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            parts = request["messages"][0]["content"]
            text = "".join(part.get("text", "") for part in parts)
            urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
            images = [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]
            server.requests.append(text)
            answer = server.quirk(request)
            if answer is None and "Look at every picture" in text:
                answer = server.check(text, images)
            elif answer is None and text.startswith("Is a coin toss"):
                answer = {"No": 0.9, "Yes": 0.1}
            elif answer is None:
                answer = server.answer(text, [np.mean(picture) for picture in images])
            if isinstance(answer, int):
                return self.send(answer, {"error": f"refused {self.headers['Authorization']}"})
            model = server.model or request["model"]
            self.send(200, {"model": model, "choices": [build_choice(answer, request)]})

        def send(self, status, body):
            server.headers += str(self.headers)
            with contextlib.suppress(ConnectionError):  # The client may have stopped waiting.
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64  # The default is less than the judge's eight threads need.

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.headers = ""
        server.answer = prefer_brighter
        server.check = answer_probe
        server.quirk = lambda request: None
        server.model = None
        server.listed = []
        server.get_list_status = lambda: 200
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
