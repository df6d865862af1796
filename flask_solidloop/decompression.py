"""Reads a response's body in pieces of a bounded size, so that a limit on it can hold."""

import zlib
from collections.abc import Iterator

import httpx

_PIECE_BYTES = 2**16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def pieces_of(response: httpx.Response) -> Iterator[bytes]:
    """Yield the body, decompressed. We ask for no compression, but a gateway may insist.

    httpx decompresses each read whole, and 64 kB of gzip can hold 64 MB.
    """
    if response.is_stream_consumed:
        yield response.content
    elif response.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
        yield from _decompressed(response.iter_raw())
    else:
        yield from response.iter_raw()


def _decompressed(reads: Iterator[bytes]) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    for packed in reads:
        try:
            while not decompressor.eof and (piece := decompressor.decompress(packed, _PIECE_BYTES)):
                yield piece
                packed = decompressor.unconsumed_tail
        except zlib.error as error:
            raise httpx.DecodingError(f"its compressed body is damaged ({error})") from None
