"""POST /v1/completions."""

import asyncio
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable

import orjson
from aiohttp import web

from input_pipeline.io.errors import UserError
from pangu_jax.inference.api import LanguageModel
from pangu_jax.inference.stream import Stream
from pangu_jax.serving.choices import Choice, Json
from pangu_jax.serving.metrics import Metrics
from pangu_jax.serving.protocol import ApiError, CompletionRequest, StreamOptions
from pangu_jax.serving.worker import Inbox, Progress, Worker

BODY_SECONDS = 60
STALL_SECONDS = 30  # that a client may leave its answer unread
PADDING = 64  # bytes; an obfuscated chunk's size is a multiple
EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Completions:
    def __init__(self, model: LanguageModel, name: str, max_queue: int) -> None:
        if not model.tokenizer:
            raise UserError(
                "this model has no tokenizer, so it cannot serve text; import it with --tokenizer"
            )
        self.models, self._tokenizer = {name: model, **model.prompted}, model.tokenizer
        self.workers = [Worker(engine) for engine in model.engines]
        self.metrics = Metrics(self.workers)
        self._capacity = sum(engine.decoder.streams for engine in model.engines) + max_queue

    def served_name(self, asked: str | None) -> str:
        """Where there is a choice, a name must be exact: a mistyped one may not fall to another model."""
        first, *others = self.models
        if asked in self.models:
            return asked
        if not asked or (not others and asked.lower().startswith("pangu")):
            return first
        only = ", ".join(map(repr, self.models))
        raise ApiError(
            404, f"there is no model {asked[:100]!r} here, only {only}", "model", "model_not_found"
        )

    async def handle(self, http: web.Request) -> web.StreamResponse:
        try:
            request = CompletionRequest.parse(await asyncio.wait_for(http.read(), BODY_SECONDS))
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        except web.RequestPayloadError:
            raise ApiError(400, "the body is cut short, or is not encoded as its headers say") from None
        name = self.served_name(request.model)
        try:
            streams, choices = await asyncio.to_thread(self._prepare, self.models[name], request)
        except UserError as error:
            raise ApiError.of(error) from None
        if len(streams) > self._capacity:
            raise ApiError(400, f"n × prompts may be at most {self._capacity} on this server", "n")
        if len(streams) + sum(len(worker.unfinished) for worker in self.workers) > self._capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")

        worker, inbox = min(self.workers, key=lambda worker: len(worker.unfinished)), Inbox()
        prompt_tokens = sum(stream.prompt_length - stream.lead for stream in streams[:: request.n or 1])
        self.metrics.prompt_tokens.inc(prompt_tokens)
        head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": name,
        }

        def usage(new: int) -> Json:
            return {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": new,
                "total_tokens": prompt_tokens + new,
            }

        worker.submit(streams, inbox)
        try:
            news, new = self._listen(inbox, len(streams)), 0
            if not request.stream:
                progress: list[list[Progress]] = [[] for _ in choices]
                async for each in news:
                    progress[each.choice].append(each)
                    new += len(each.tokens)
                written = await asyncio.to_thread(lambda: list(map(Choice.write, choices, progress)))
                whole = json_response(head | {"choices": written, "usage": usage(new)})
                await whole.prepare(http)
                await _unless_stalled(http, whole.write_eof())
                return whole
            options = request.stream_options or StreamOptions()
            response = web.StreamResponse(headers=EVENT_HEADERS)
            await response.prepare(http)

            async def send(body: Json) -> None:
                await _unless_stalled(http, response.write(_event(body, bool(options.include_obfuscation))))

            try:
                async for each in news:
                    new += len(each.tokens)
                    so_far = {"usage": usage(new)} if options.continuous_usage_stats else {}
                    await send(head | {"choices": [choices[each.choice].write([each])]} | so_far)
                if options.include_usage:
                    await send(head | {"choices": [], "usage": usage(new)})
            except ApiError as error:  # too late for a status
                await send(error.body)
            await _unless_stalled(http, response.write_eof(b"data: [DONE]\n\n"))
            return response
        finally:
            worker.withdraw(streams)

    def _prepare(self, model: LanguageModel, request: CompletionRequest) -> tuple[list[Stream], list[Choice]]:
        seq_len, streams, choices = model.config.seq_len, [], list[Choice]()
        settings, asked = request.settings(seq_len), request.exact_max_tokens
        for prompt in request.prompts:
            ids = model.encode(prompt).tolist()
            if len(ids) + max(asked or 0, 1) > seq_len + 1:
                advice = (
                    f", which leaves {seq_len + 1 - len(ids)} for max_tokens" if len(ids) <= seq_len else ""
                )
                message = f"the model's context is {seq_len} tokens and the prompt has {len(ids)}{advice}"
                raise ApiError(400, message, "max_tokens" if advice else "prompt", "context_length_exceeded")
            echo = (
                (prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)) if request.echo else None
            )
            for sample in range(request.n or 1):
                streams.append(model.new_stream(ids, settings, sample))
                choices.append(Choice(len(choices), self._tokenizer, ids, echo, request.logprobs is not None))
        return streams, choices

    async def _listen(self, inbox: Inbox, unfinished: int) -> AsyncIterator[Progress]:
        start, is_first = time.monotonic(), True
        while unfinished:
            progress = await inbox.get()
            if isinstance(progress, Exception):
                raise ApiError(
                    500,
                    str(progress)
                    if isinstance(progress, UserError)
                    else "the model failed; see the server's log",
                )
            if is_first:
                self.metrics.first_token.observe(time.monotonic() - start)
            self.metrics.generated_tokens.inc(len(progress.tokens))
            unfinished, is_first = unfinished - bool(progress.finish_reason), False
            yield progress
        self.metrics.duration.observe(time.monotonic() - start)


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


async def _unless_stalled(http: web.Request, write: Awaitable[None]) -> None:
    """Drops a client that has stopped reading, whose answer would otherwise stay in memory for good."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await write
    except TimeoutError:
        if http.transport:
            http.transport.abort()
        raise ConnectionResetError from None


def _event(body: Json, is_padded: bool) -> bytes:
    if is_padded:
        body = body | {"obfuscation": secrets.token_urlsafe(PADDING)[: -len(orjson.dumps(body)) % PADDING]}
    return b"data: " + orjson.dumps(body) + b"\n\n"
