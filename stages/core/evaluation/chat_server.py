"""Asks the user's own OpenAI-compatible server for greedy replies.

Every request goes to the address that was given: no proxy is used, and no redirect is followed.
"""

import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from stages.core.data.turns import REASONING, Message, dumped
from stages.core.errors import UserError, first_line

KEY_VARIABLE = "QUANTMILL_API_KEY"
_VERSIONS = ("/v1", "/v3")  # OpenVINO Model Server has the second.
_OF_ONE_REQUEST = (400, 413, 422, 500)  # such as a long prompt, or a call that does not parse
_CONNECT_SECONDS = 10


class NotReadyError(UserError):
    """The server does not listen yet, or is still loading its model."""


@dataclass(frozen=True)
class Reply:
    """What the server answered to one request, or why it did not."""

    message: Message = field(default_factory=dict)  # in OpenAI's form
    prompt_tokens: int | None = None
    error: str | None = None


class Server:
    """One model on one server. Threads may share it."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has a character that no key can have. Set it anew.")
        self.url, self.model, self.owner, self._key = _parsed(url), "", "", key
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            verify=ssl.create_default_context(),  # the system's certificates, and SSL_CERT_FILE
            trust_env=False,
        )

    @property
    def address(self) -> str:
        """The URL without any password or query, for messages."""
        return f"{self.url.scheme}://{self.url.netloc.decode()}{self.url.path.rstrip('/')}"

    def find(self, model: str | None, wait: float) -> None:
        """Finds the API's path and the model, and gives the server `wait` seconds to start."""
        deadline = time.monotonic() + wait
        while True:
            try:
                owners = self._models()
                break
            except NotReadyError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.25)
        if not (model or len(owners) == 1):
            listed = f"has the models {', '.join(owners)}" if owners else "lists no model"
            raise UserError(f"{self.address} {listed}. Name yours with --model.")
        self.model = model or next(iter(owners))
        self.owner = owners.get(self.model) or next(iter(owners.values()), "")

    def chat(
        self, messages: list[Message], tools: Sequence[dict[str, Any]], max_tokens: int
    ) -> Reply:
        """Returns the reply to a conversation, which is as the readers of data give it."""
        request = {"messages": as_openai(messages)} | ({"tools": list(tools)} if tools else {})
        return self._reply("/chat/completions", request, max_tokens)

    def complete(self, prompt: str, max_tokens: int) -> Reply:
        """Returns how a model with no chat template goes on."""
        return self._reply("/completions", {"prompt": prompt}, max_tokens)

    def close(self) -> None:
        """Drops the connections."""
        self._client.close()

    def _models(self) -> dict[str, str]:
        """Returns each model's owner by its name, and keeps the path under which they are."""
        base = self.url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        is_whole = base.endswith(_VERSIONS) or base != self.url.path.rstrip("/")
        for path in [base] if is_whole else [*(base + version for version in _VERSIONS), base]:
            response = self._send("GET", f"{path}/models")
            try:
                listed = response.raise_for_status().json()["data"] or []
                owners = {str(model["id"]): str(model.get("owned_by", "")) for model in listed}
            except (httpx.HTTPStatusError, ValueError, LookupError, TypeError):
                continue
            self.url = self.url.copy_with(path=path or "/")
            return owners
        if not is_whole:
            raise UserError(
                f"{self.address} lists no models under /v1 or /v3. If it is an OpenAI-compatible "
                "server, give its whole URL, which ends in /chat/completions, and --model."
            )
        self.url = self.url.copy_with(path=base or "/")
        return {}

    def _reply(self, endpoint: str, request: dict[str, Any], max_tokens: int) -> Reply:
        # Any penalty is left to the export's own settings, since those are what users will get.
        body = {"model": self.model, **request, "temperature": 0, "max_tokens": max_tokens}
        response = self._send("POST", self.url.path.rstrip("/") + endpoint, body)
        if response.status_code in _OF_ONE_REQUEST:
            return Reply(error=self._complaint(response))
        if not response.is_success:
            busy = response.status_code == httpx.codes.TOO_MANY_REQUESTS
            raise UserError(
                f"{self.address}{endpoint} answers {self._complaint(response)}. "
                + ("Lower --concurrency." if busy else "Check the URL, --model and its log.")
            )
        try:
            return _from_openai(response.json())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.address}{endpoint} answers with no completion in OpenAI's form "
                f"({self._complaint(response)}). Check the URL."
            ) from error

    def _send(self, method: str, path: str, body: Any = None) -> httpx.Response:
        try:
            response = self._client.request(method, self.url.copy_with(path=path), json=body)
        except httpx.ReadTimeout as error:
            raise UserError(
                f"{self.address} has not answered in {self._client.timeout.read:g} s. "
                "Raise --timeout, or lower --concurrency."
            ) from error
        except httpx.HTTPError as error:
            advice = "Start the server, or check the URL. With --wait, it gets time to start."
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = "Name the file of your own certificate authority in SSL_CERT_FILE."
            raise NotReadyError(
                f"there is no answer from {self.address} ({first_line(error)}). {advice}"
            ) from error
        if response.has_redirect_location:
            raise UserError(
                f"{self.address} redirects to {response.headers['location'][:200]!r}, and replay "
                "sends nothing elsewhere. If that is your server, give its URL."
            )
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise UserError(
                f"{self.address} answers {self._complaint(response)}. "
                f"Put {'the right' if self._key else 'its'} API key in {KEY_VARIABLE}."
            )
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            raise NotReadyError(
                f"{self.address} answers {self._complaint(response)}. "
                "Run this again when it is ready, or give it time with --wait."
            )
        return response

    def _complaint(self, response: httpx.Response) -> str:
        """Returns the status, and the server's own words."""
        try:
            said = (content := response.json()).get("error", content)
            said = said["message"] if isinstance(said, dict) else said
        except (ValueError, LookupError, AttributeError):
            said = response.text
        words = " ".join("".join(c if c.isprintable() else " " for c in str(said)).split())
        words = words.replace(self._key, "***") if self._key else words
        return f"{response.status_code}: {words[:300].rstrip('.') or response.reason_phrase}"


def as_openai(messages: list[Message]) -> list[Message]:
    """Returns the turns as servers take them: arguments as text, and an id for every call."""
    turns: list[Message] = []
    unanswered: list[str] = []
    for position, message in enumerate(messages):
        turn = {key: value for key, value in message.items() if key != "weight"}
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                # Mistral's templates want nine letters or digits.
                {"id": f"c{position:04}n{number:03}"} | call | {"function": _spelled(call)}
                for number, call in enumerate(turn["tool_calls"])
            ]
            unanswered = [call["id"] for call in turn["tool_calls"]]
        elif turn["role"] == "tool":
            turn.setdefault("tool_call_id", unanswered.pop(0) if unanswered else "")
        turns.append(turn)
    return turns


def _spelled(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else dumped(arguments)
    return {"name": call["function"]["name"], "arguments": text}


def _from_openai(completion: dict[str, Any]) -> Reply:
    choice = completion["choices"][0]
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    calls = [{"function": dict(call["function"])} for call in message.get("tool_calls") or ()]
    thought = next(filter(None, map(message.get, REASONING)), "")
    return Reply(
        {"content": str(content), "tool_calls": calls, "reasoning_content": str(thought)},
        (completion.get("usage") or {}).get("prompt_tokens"),
    )


def _parsed(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) >= 2**16:
        raise UserError("that is no server's URL. Write it like http://localhost:8080/v1.")
    return parsed
