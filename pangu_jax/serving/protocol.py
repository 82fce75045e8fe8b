"""OpenAI's completions request and error form."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from input_pipeline.io.errors import UserError
from pangu_jax.inference.request import SettingError, Settings

MAX_CHOICES = 128  # prompts × n
DEFAULT_MAX_TOKENS = 16
StopString = Annotated[str, StringConstraints(max_length=256)]
SHAPES = {
    "prompt": "must be a string, a list of token ids, or a list of either",
    "stop": "must be a string of up to 256 characters, or a list of up to 16",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        kind = "server_error" if status >= 500 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: UserError) -> "ApiError":
        return cls(400, str(error), error.name if isinstance(error, SettingError) else "prompt")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None  # in a last chunk
    continuous_usage_stats: bool | None = None  # vLLM's: the usage so far, in every chunk
    include_obfuscation: bool | None = None  # padding, so that a chunk's size does not betray its text


class CompletionRequest(_Strict):
    """A null means the default, except that a null `max_tokens` means all that the context holds."""

    model: str | None = None
    prompt: (
        str
        | Annotated[list[int], Field(fail_fast=True)]
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Annotated[list[int], Field(fail_fast=True)]], Field(fail_fast=True)]
    )
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    logprobs: int | None = None
    echo: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None  # a label for the caller's own use
    # Beyond OpenAI's, under the names that other servers use.
    top_k: int | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    # Accepted only where they ask for nothing.
    best_of: int | None = None
    logit_bias: dict[str, Any] | None = None
    suffix: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> "CompletionRequest":
        try:
            request = cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise _explain(error) from None
        for name, is_asked, why in (
            ("best_of", request.best_of not in (None, request.n or 1), "is supported only when it equals n"),
            ("logit_bias", request.logit_bias, "is not supported"),
            ("suffix", request.suffix, "is not supported: the model cannot fill in the middle of a text"),
            ("stream_options", request.stream_options and not request.stream, "needs stream to be true"),
            (
                "n",
                len(request.prompts) * (request.n or 1) > MAX_CHOICES,
                f"× prompts may be at most {MAX_CHOICES}",
            ),
        ):
            if is_asked:
                raise ApiError(400, f"{name} {why}", name)
        return request

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def exact_max_tokens(self) -> int | None:
        """What the caller asked for in so many words."""
        return self.max_tokens if "max_tokens" in self.model_fields_set else None

    def settings(self, seq_len: int) -> Settings:
        given: dict[str, Any] = {
            name: value for name, value in self if name in Settings.__dataclass_fields__ and value is not None
        }
        given.setdefault("max_tokens", seq_len)
        return Settings(
            **given,
            ignore_end=bool(self.ignore_eos),
            score_prompt=bool(self.echo) and self.logprobs is not None,
        )


def _explain(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    if not first["loc"]:
        return ApiError(400, f"the body must be a JSON object: {first['msg']}")
    name = str(first["loc"][0])[:100]
    if first["type"] == "extra_forbidden":
        path = ".".join(map(str, first["loc"]))[:100]
        return ApiError(
            400, f"{path} is not a parameter that this server supports", name, "unknown_parameter"
        )
    if first["type"] == "missing":
        return ApiError(400, f"{name} is required", name)
    return ApiError(400, f"{name} {SHAPES[name]}" if name in SHAPES else f"{name}: {first['msg']}", name)
