"""Packs the trials that are saved with the searcher. A long search has thousands between two snapshots."""

import pickle
import zlib
from collections.abc import Mapping
from typing import Any


class TrialPacker:
    """Trials are much alike, so each is compressed once, with the first as zlib's dictionary."""

    def __init__(self) -> None:
        self._first = b""
        self._packed: dict[str, bytes] = {}

    def pack(self, stored_forms: Mapping[str, object]) -> dict[str, Any]:
        """Returns fields for the searcher's file. A trial's stored form must never change."""
        self._packed = {
            trial_id: self._packed.get(trial_id) or self._compress(form)
            for trial_id, form in stored_forms.items()
        }
        return {"trials": self._packed, "dictionary": self._first}

    def _compress(self, stored_form: object) -> bytes:
        pickled = pickle.dumps(stored_form)
        self._first = self._first or pickled
        compressor = zlib.compressobj(zdict=self._first)
        return compressor.compress(pickled) + compressor.flush()


def unpack_trials(stored: Mapping[str, Any]) -> dict[str, object]:
    if "dictionary" not in stored:  # format 1
        return dict(stored["trials"])
    return {
        trial_id: pickle.loads(zlib.decompressobj(zdict=stored["dictionary"]).decompress(packed))
        for trial_id, packed in stored["trials"].items()
    }
