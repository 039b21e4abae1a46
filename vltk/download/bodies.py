"""Reading a response's body within its byte cap, which counts decoded bytes."""

from collections.abc import Callable
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile

from aiohttp import ClientResponse

from vltk.download.policy import Body, Failed, Policy

SPOOL_IN_MEMORY = 1_000_000  # bytes a body


async def read_body(response: ClientResponse, policy: Policy) -> Body:
    most = policy.max_bytes
    if (response.content_length or 0) <= most:
        if policy.spool is None:
            chunks: list[bytes] = []
            if await _copy(response, chunks.append, most):
                return Body(b"".join(chunks))
        else:
            with ExitStack() as unless_whole:
                # It has no name, so a run that is killed leaves nothing behind.
                file = unless_whole.enter_context(
                    SpooledTemporaryFile(SPOOL_IN_MEMORY, dir=str(policy.spool))
                )
                if await _copy(response, file.write, most):
                    file.seek(0)
                    unless_whole.pop_all()
                    return Body(b"", file=file)
    raise Failed("too_large", f"more than {most:,} bytes")


async def read_start(response: ClientResponse, enough: int) -> Body:
    chunks: list[bytes] = []
    await _copy(response, chunks.append, enough)
    return Body(b"".join(chunks))


async def _copy(response: ClientResponse, write: Callable[[bytes], object], most: int) -> bool:
    """Whether the body ended within `most` bytes."""
    size = 0
    while size <= most and (chunk := await response.content.readany()):
        write(chunk)
        size += len(chunk)
    return size <= most
