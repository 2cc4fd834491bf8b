"""Which files come from one recording, by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ivtorch.data.tables import tidy

# Names that leave no doubt: ivtorch's own, ESC-50's, UrbanSound8K's, and BirdNET's segments.
_STATED = [
    re.compile(r"(.+?)__.*"),
    re.compile(r"[1-5]-(\d+)-[A-Z](?:-\d\d?)?"),
    re.compile(r"(\d+)-\d-\d+-\d+"),
    re.compile(r"(?:[01]\.\d+_\d+_)?(.+)_\d+\.\d+s_\d+\.\d+s"),
]
_COPY = re.compile(r"^Copy of |( ?\(\d+\)|( - |[ _-])[Cc]opy( ?\d+)?| \((another )?copy\))+$")
# A few digits, since six are the time of day at which a recorder began a file.
_PIECE = re.compile(
    r"(.+?)(?:[-_ .]?(?:seg(?:ment)?|chunk|part|piece|slice|clip)[-_ ]?\d+"
    r"|[-_ .]\d{1,4}|_\d+\.\d+[-_]\d+\.\d+)",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"\D*\d{1,5}")
# More files called `x (n)` than this were renamed in bulk, or downloaded under one name.
_MOST_COPIES = 5
# A class needs this many series of numbered files before words are taken to name recordings.
_LEAST_SERIES = 4


def sources_by_name(paths: Sequence[Path], labels: Sequence[tuple[str, ...]]) -> list[str]:
    """The source that each file shares with others, or "" where it is its own."""
    originals = [_COPY.sub("", tidy(path.stem)) for path in paths]
    places = [str(path.parent / (x or path.stem)) for path, x in zip(paths, originals, strict=True)]
    copies, sources = Counter(places), list(map(_stated, originals))
    stated = set(sources) - {""}
    classes = defaultdict(list)
    for n, original in enumerate(originals):
        sources[n] = sources[n] or (original if original in stated else "")
        if not sources[n]:
            classes[labels[n]].append(n)
    for names, members in classes.items():
        guesses = _series([(paths[n].parent, originals[n]) for n in members], names)
        sizes = Counter(guesses)
        series = sum(bool(guess) and size > 1 for guess, size in sizes.items())
        for n, guess in zip(members, guesses, strict=True):
            # `rec12` is one recording, unless it is most of its class. `bark` may be anything.
            identified = re.search(r"\d", guess) and (
                series > 2 or 2 * sizes[guess] <= len(members)
            )
            if guess and (identified or series >= _LEAST_SERIES):
                sources[n] = guess
            elif copies[places[n]] <= min(_MOST_COPIES, len(members) - 1):
                sources[n] = places[n]
    uses = Counter(sources)
    return [source if uses[source] > 1 else "" for source in sources]


def _stated(stem: str) -> str:
    return next((match[1] for pattern in _STATED if (match := pattern.fullmatch(stem))), "")


def _series(files: Sequence[tuple[Path, str]], labels: tuple[str, ...]) -> list[str]:
    """What each numbered file of a class has in common with its series, if not just the class."""
    classes = {label.casefold() for label in labels}
    prefixes = [match[1] if (match := _PIECE.fullmatch(stem)) else "" for _, stem in files]
    folders = Counter(
        x for x, _ in set(zip(prefixes, (folder for folder, _ in files), strict=True))
    )
    series = []
    for (folder, stem), prefix in zip(files, prefixes, strict=True):
        numbered = _NUMBERED.fullmatch(stem) and not re.fullmatch(r"fold\d+", folder.name)
        guesses = [prefix, folder.name if numbered else ""]
        # Where every folder has a `take_000.wav`, the folder says more than the name does.
        guesses = guesses[::-1] if folders[prefix] > 1 else guesses
        series.append(next((x for x in guesses if x and x.casefold() not in classes), ""))
    return series
