"""The program's files as they were before any edit. Their code may use an edited function in another way."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

# An assignment to an attribute, unless it only gives `self` a layer or a tensor, which stays in its class.
_STORE = re.compile(r"\.([^\s.=]+) *= *(?![= ]|torch\.|nn\.)|(?<!self)\.([^\s.=]+) *= *(?![= ])")


class Project:
    """Each question is about the files other than one, whose text the caller may have edited."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._matches = cache(self._first_matches)
        self._setters: dict[str, set[str]] = defaultdict(set)  # the files that set each attribute
        for file, text in texts.items():
            for store in _STORE.finditer(text):
                self._setters[store[1] or store[2]].add(file)

    def sets(self, attribute: str, apart_from: str) -> bool:
        return any(file != apart_from for file in self._setters.get(attribute, ()))

    def search(self, pattern: re.Pattern[str], apart_from: str) -> re.Match[str] | None:
        return next((match for file, match in self._matches(pattern) if file != apart_from), None)

    def _first_matches(self, pattern: re.Pattern[str]) -> list[tuple[str, re.Match[str]]]:
        return [(file, match) for file, text in self._texts.items() if (match := pattern.search(text))]
