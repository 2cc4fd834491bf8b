"""Which recordings the names in a trial list stand for."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from ivtorch.data.tables import tidy
from ivtorch.data.trials import Trial
from ivtorch.runtime.errors import InputError, require

_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".aac", ".sph", ".mp4", ".npy")


class Titles:
    """Finds a title by itself, or by the end of its path, with any audio suffix or none."""

    def __init__(self, titles: Iterable[str]) -> None:
        self._exact = {tidy(title): title for title in titles}
        self._by_depth: dict[int, dict[tuple[str, ...], list[str]]] = {}

    def find(self, name: str) -> str | None:
        if name in self._exact:
            return self._exact[name]
        if (depth := len(parts := _parts(name))) not in self._by_depth:
            index = self._by_depth[depth] = {}
            for tidied, title in self._exact.items():
                index.setdefault(_parts(tidied)[-depth:], []).append(title)
        found = self._by_depth[depth].get(parts, [])
        if found[1:]:
            found = [x for x in found if x.endswith(PurePosixPath(name).suffix)] or found
        require(not found[1:], f"{name!r} may mean {' or '.join(found[:2])}: give more of its path")
        return found[0] if found else None


def _parts(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name.replace("\\", "/"))
    return (path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path).parts


def find_sides(
    trials: Sequence[Trial], titles: Sequence[str], speakers: Mapping[str, str]
) -> dict[str, list[str]]:
    """For each name in the trials, its titles.

    A test is one recording. So is an enrolment, unless it is a speaker: then it is all those
    recordings of that speaker which no trial tests.
    """
    known, tests = Titles(titles), dict.fromkeys(trial.test for trial in trials)
    names = tests | dict.fromkeys(trial.enrol for trial in trials)
    sides = {name: [title] for name in names if (title := known.find(name))}
    tested, enrolled = {x for name in tests for x in sides.get(name, ())}, dict[str, list[str]]()
    for title in titles:
        if title in speakers and title not in tested:
            enrolled.setdefault(speakers[title], []).append(title)
    untested = names.keys() - tests
    sides = {name: some for name, some in enrolled.items() if name in untested} | sides
    if missing := [name for name in names if name not in sides]:
        raise InputError(
            f"{len(missing)} of the {len(names)} names in the trials, such as {missing[0]!r}, are "
            f"not among the recordings, which have names such as {titles[0]!r}. To enrol a speaker "
            "by name, give utt2spk and recordings that are not tested"
        )
    return sides
