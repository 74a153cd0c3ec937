"""A scripted LLM behind an OpenAI-compatible server on loopback, which logs what it is asked.

It searches once for the question, and answers with the question's last word, in whichever protocol
its prompt asks for. Its judge rejects a query that starts with an odd word until the refiner has
put "better" after it. A probe is told how many searches it has seen.
"""

import collections
import json
import re
import threading
import time

from tests.loopback import Handler, LoopbackServer

DROP = 0, None
"""As a fault: hang up with no reply."""
# The question's label, what ends the prompt, what ends the results, and the two turns.
_PROTOCOLS = {
    "<|begin_of_query|>": (
        "User:",
        "Assistant: <think>",
        "<|end_of_documents|>\n\n",
        "I should look. <|begin_of_query|> {} <|end_of_query|> overrun",
        "Now I know.</think>\n\n<answer> {} </answer> overrun",
    ),
    "Action: finish[": (
        "Question: ",
        "Question: ",
        "Observation: Doc",
        "Thought: I should look.\nAction: search[{}]\nObservation: overrun",
        "Thought: Now I know.\nAction: finish[{}]\nObservation: overrun",
    ),
    "<information>": (
        "Question: ",
        "[assistant]",
        "</information>\n",
        "<think>I should look.</think>\n<search> {} </search> overrun",
        "<think>Now I know.</think>\n<answer> {} </answer> overrun",
    ),
}


def continue_turn(prompt):
    known = (rules for sign, rules in _PROTOCOLS.items() if sign in prompt)
    label, opening, results_end, search, answer = next(known, None)
    question, written = re.search(f"{label}(.*)", prompt)[1], prompt.partition(opening)[2]
    if results_end not in written:
        return search.format(question)
    begun = written.rpartition(results_end)[2].lstrip("\n")
    return answer.format(question.split()[-1]).removeprefix(begun)


def answer_probe(prompt):
    """None for any other request."""
    seen = len(re.findall(r"Doc 1\b|\(1\)w", prompt))
    if "Stop searching" in prompt:
        return f"Action: finish[seen {seen}]\nObservation: overrun"
    return f" seen {seen}</answer> overrun" if prompt.endswith("<answer>") else None


def log_probability(character):
    return -ord(character) / 100


def _logprobs(text, chat):
    values = list(map(log_probability, text))
    if chat:
        return {"content": [{"token": t, "logprob": v} for t, v in zip(text, values, strict=True)]}
    return {"tokens": list(text), "token_logprobs": values}


def criticize(message):
    if failed := re.search(r"Failed query: (.*)", message):
        return f"<instruction>Look harder.</instruction><query>w1 w2 w3 {failed[1]} better</query>"
    query = re.search(r"Current sub-query: (.*)", message)[1]
    accepted = query.endswith("better") or query.split()[0][-1] in "02468"
    return f"<satisfactory>{'Yes' if accepted else 'no'}</satisfactory>\n<reason>why</reason>"


def generate(prompt, max_tokens, stop=(), *, keep_stop=True, thinking="", reason=None):
    """The role that the prompt is for, the reply, and why it ended. A token is a character."""
    if "Question:" not in prompt and "User:" not in prompt:
        role, text = "other", "."
    elif "Current sub-query" in prompt or "Failed query" in prompt:
        role, text = "refiner" if "Failed query" in prompt else "judge", criticize(prompt)
    elif probed := answer_probe(prompt):
        role, text = "probe", reason(prompt) if reason else probed
    else:
        is_trace = "</think>" in stop or max_tokens in (1024, 1024 + 4096)
        role, text = "trace" if is_trace else "reasoner", (reason or continue_turn)(prompt)
    text = thinking + text
    if ends := [(text.find(string), string) for string in stop if string in text]:
        start, found = min(ends)
        text = text[:start] + found * keep_stop
    return role, text[:max_tokens], "length" if len(text) > max_tokens else "stop"


class MockServer(LoopbackServer):
    def __init__(self, *models, keep_stop=True, context=8192):
        """With no context it lists none, as hosted servers do. With no models it has no list."""
        super().__init__(_Handler)
        self.models, self.keep_stop, self.context = models, keep_stop, context
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.keys = [], set()
        self.usage = collections.defaultdict(collections.Counter)
        self.fault = lambda role, prompt: None
        """May give DROP, or (status, body, headers) to send instead of the reply."""
        self.refusal = lambda body: None
        """May give the message of a 400."""
        self.reason = None
        """May write the reasoner's turns and probes instead, from the prompt."""
        self.rewrite = lambda body, choice: choice
        self.thinking, self.hidden_usage = "", lambda usage: {}
        self.delay, self.running, self.most_running = 0, 0, 0
        self.lock = threading.Lock()


class _Handler(Handler):
    def do_GET(self):
        limit = {"max_model_len": self.server.context} if self.server.context else {}
        entries = [{"id": model} | limit for model in self.server.models]
        status = 404 if self.path != "/v1/models" else 200 if entries else 401
        self._send(status, {"data": entries})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chat = self.path == "/v1/chat/completions"
        prompt = "\n".join(m["content"] for m in body["messages"]) if chat else body["prompt"]
        role, text, ending = generate(
            prompt,
            body.get("max_tokens") or body["max_completion_tokens"],
            body.get("stop", ()),
            keep_stop=server.keep_stop,
            thinking=server.thinking * chat,
            reason=server.reason,
        )
        with server.lock:
            server.requests.append((role, body))
            server.keys.add(self.headers["Authorization"])
            server.usage[role]["calls"] += 1
            server.running += 1
            server.most_running = max(server.most_running, server.running)
        time.sleep(server.delay)
        refusal = server.refusal(body)
        fault = (400, {"error": {"message": refusal}}) if refusal else server.fault(role, prompt)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(text)}
        with server.lock:
            server.running -= 1
            server.usage[role].update({} if fault else usage)
        usage |= server.hidden_usage(usage)
        choice = {"message": {"content": text}} if chat else {"text": text}
        choice |= {"logprobs": _logprobs(text, chat)} if "logprobs" in body else {}
        choice = server.rewrite(body, choice | {"finish_reason": ending})
        if fault is not DROP:
            self._send(*fault or (200, {"choices": [choice], "usage": usage}))

    def _send(self, status, body, headers=()):
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(payload)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)
