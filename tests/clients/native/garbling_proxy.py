"""Run the real proxy, but damage two in three of its answers as they are sent."""

import itertools
import random
import struct
import sys
import zlib

from kcache import background
from kcache.ipc import protocol

rng, turns, send = random.Random(15), itertools.cycle([True, True, False]), protocol.send


class Capture(bytearray):
    def sendall(self, data, _):
        self += data


def garbled(head, payload):
    way = rng.choice(["cut", "flipped", "wrong length", "noise"])
    if way == "wrong length":  # of a field, with a checksum that still matches
        size = struct.pack("<I", rng.choice([len(payload), 2**31, 2**32 - 1]))
        fields = payload[:1] + size + payload[5:-4]
        payload = fields + struct.pack("<I", zlib.adler32(fields))
    send(message := Capture(), head, payload)
    place = rng.choice([rng.randrange(12), rng.randrange(14, len(message))])
    if way == "flipped":
        message[place] ^= 1 << rng.randrange(8)
    return {"cut": message[:place], "noise": rng.randbytes(place)}.get(way, message)


def sometimes_garbled(channel, head, payload=b""):
    if payload and next(turns):
        return channel.sendall(garbled(head, payload))
    return send(channel, head, payload)


protocol.send = sometimes_garbled
background.main(*sys.argv[1:])
