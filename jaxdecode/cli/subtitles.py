"""SubRip files."""

from collections.abc import Sequence

from jaxdecode.llm.requests import Segment


def as_srt(segments: Sequence[Segment]) -> str:
    """A numbered cue for each segment that has any text."""
    spoken = [each for each in segments if each.text.strip()]
    return "".join(
        f"{number}\n{_time(each.start)} --> {_time(each.end)}\n{_line(each.text)}\n\n"
        for number, each in enumerate(spoken, 1)
    )


def _time(seconds: float) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{thousandths:03}"


def _line(text: str) -> str:
    """The format has no escapes. So what a player would take for markup gets a lookalike."""
    return " ".join(text.split()).translate(str.maketrans("<>{}", "\u2039\u203a()"))
