import gzip
import itertools
import random
import zlib

import httpx
import pytest

from flask_solidloop.decompression import pieces_of

BODY = b"data: 1\n\n" * 2**20


def response(reads, encoding):
    return httpx.Response(200, headers={"content-encoding": encoding}, content=iter(reads))


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("GZIP", gzip.compress), ("deflate", zlib.compress)],
)
def test_a_compressed_body_comes_whole_in_small_pieces(encoding, pack):
    packed = pack(BODY)
    cuts = [0, 1, *sorted(random.Random(1).sample(range(2, len(packed)), 5)), len(packed)]
    reads = [packed[start:end] for start, end in itertools.pairwise(cuts)]

    pieces = list(pieces_of(response(reads, encoding)))

    assert b"".join(pieces) == BODY
    assert max(map(len, pieces)) <= 2**16


def test_a_damaged_body_is_an_http_error():
    with pytest.raises(httpx.HTTPError, match="damaged"):
        list(pieces_of(response([b"not gzip"], "gzip")))
