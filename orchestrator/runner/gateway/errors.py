"""The gateway's refusals, which each API then writes in its own form."""

import logging
from typing import Any

from orchestrator.runner.client.session import ModelFailed, SessionOver
from paceline._core.errors import text_of
from paceline.episode import EpisodeLimit
from renderer import RenderError

log = logging.getLogger(__name__)

LIMIT_CODES = {"context": "context_length_exceeded", "turns": "turn_limit_reached"}
ENDED_CODE = "episode_ended"


class ApiError(Exception):
    """A refused request, with the fields of OpenAI's error object."""

    def __init__(
        self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def unsupported(message: str, param: str) -> ApiError:
    return ApiError(message, code="unsupported_parameter", param=param)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case EpisodeLimit():
            return ApiError(str(error), code=LIMIT_CODES[error.stop], param="messages")
        case RenderError():
            return ApiError(str(error))
        case SessionOver():
            return ApiError("This episode has ended.", code=ENDED_CODE)
        case ModelFailed():
            return ApiError(str(error), status=502)
    log.error("the gateway failed", exc_info=error)
    return ApiError(f"{type(error).__name__}: {error}", status=500)


def openai_error(error: ApiError) -> dict[str, Any]:
    described = {
        "message": text_of(error),
        "type": "invalid_request_error" if error.status < 500 else "server_error",
        "param": error.param and error.param[:100].encode(errors="replace").decode(),
        "code": error.code,
    }
    return {"error": described}
