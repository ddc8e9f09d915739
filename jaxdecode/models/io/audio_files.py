"""Decoding an audio file with FFmpeg."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32


def read_audio(path: Path, rate: int, most: int) -> Float32[np.ndarray, " samples"]:
    """Mono samples at this rate. It stops reading once there are more than `most`."""
    import av  # It loads all of FFmpeg, which models of text can do without.

    # Before version 19, PyAV refuses a file whose tags are not UTF-8.
    lenient: Any = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
    pieces, count = [np.zeros(0, np.float32)], 0
    # FFmpeg gets the open file and no protocol, so neither a name nor a playlist can send it
    # anywhere else.
    with path.open("rb") as file:
        try:
            with av.open(file, "r", options={"protocol_whitelist": "none"}, **lenient) as media:
                for frame in _resampled(media, rate) if media.streams.audio else ():
                    pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
                    if (count := count + frame.samples) > most:
                        break
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror
            raise ValueError(f"{path} is damaged or is not an audio file: {cause}.") from error
    return np.concatenate(pieces)


def _resampled(media: Any, rate: int) -> Iterator[Any]:
    import av

    def kind(frame: Any) -> tuple[int, str, str]:
        return frame.sample_rate, frame.layout.name, frame.format.name

    stream = media.streams.audio[0]
    packets = (
        _mp3_frames(media.demux(stream)) if media.format.name == "mp3" else media.demux(stream)
    )
    frames = (frame for packet in packets for frame in stream.decode(packet))
    # The rate or the channels may change on the way, and a resampler serves only one kind of frame.
    for _, run in itertools.groupby(frames, kind):
        resampler = av.AudioResampler(format="flt", rate=rate)
        for frame in itertools.chain(run, [None]):  # None flushes the resampler.
            yield from resampler.resample(frame)


def _mp3_frames(packets: Iterator[Any]) -> Iterator[Any]:
    """Leaves out what FFmpeg would take for damage: a joined file's tag, and zeros at the end."""
    import av

    tag_bytes = 0
    for packet in packets:
        audio = data = bytes(packet)
        while audio and (tag_bytes := tag_bytes or _tag_size(audio)):
            audio, tag_bytes = audio[tag_bytes:], max(tag_bytes - len(audio), 0)
        if not data or audio.strip(b"\0"):  # An empty packet flushes the decoder.
            yield packet if audio == data else av.Packet(audio)


def _tag_size(data: bytes) -> int:
    """The size of the ID3 tag that the data starts with, counting any zeros before it, or 0."""
    if not (tag := data.lstrip(b"\0")).startswith(b"ID3"):
        return 0
    # Its header of 10 bytes ends in the size of the rest, at 7 bits to a byte.
    rest = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:10])))
    return len(data) - len(tag) + 10 + rest
