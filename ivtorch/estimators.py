"""scikit-learn's transformer and classifier, for `Pipeline` and `cross_val_score`."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from ivtorch.config import USUAL_FRAME_RATE, DetectorConfig
from ivtorch.data.manifest import Manifest, with_sources
from ivtorch.data.memory import names_files
from ivtorch.data.recordings import frame_dim_of, list_audio
from ivtorch.inference.files import embed, tag
from ivtorch.inference.saving import load_extractor
from ivtorch.models.extractor import Extractor
from ivtorch.runtime.errors import require
from ivtorch.training.extractors import fit_extractor
from ivtorch.training.files import train
from ivtorch.training.jobs import AnyConfig, settled_config


class _Estimator(BaseEstimator):
    def __init__(
        self,
        config: AnyConfig = None,
        *,
        components: int | None = None,
        rank: int | None = None,
        extractor: Extractor | str | Path | None = None,
        sample_rate: int | None = None,
        frame_rate: int | None = None,
        random_state: int = 0,
    ) -> None:
        self.config, self.components, self.rank = config, components, rank
        self.extractor, self.sample_rate, self.frame_rate = extractor, sample_rate, frame_rate
        self.random_state = random_state

    def _rows(self, X: Any, frame_dim: int = 0) -> Manifest:
        """One entry for each row, under a name of its own, since a file may come twice."""
        require(not isinstance(X, str | Path), "X must hold one file or waveform for each row")
        rows = X.to_numpy() if hasattr(X, "to_numpy") else X
        if isinstance(rows, np.ndarray) and rows.dtype.kind in "OU":
            rows = rows.ravel()
        rows = list(rows)
        # Any number marks arrays as frames, until the model that will read them is known.
        dim = frame_dim or int(bool(self.frame_rate) and not names_files(rows))
        entries = list_audio(rows, None, self.sample_rate, "X", dim)
        require(len(entries) == len(rows) > 0, "X must hold one file or waveform for each row")
        return Manifest([entry._replace(key=f"X[{n}]") for n, entry in enumerate(entries)])

    def _settings(self, rows: Manifest) -> DetectorConfig:
        config = settled_config(self.config)
        model = replace(config.model, tracker=None)
        if not model.frame_dim and (dim := frame_dim_of(rows.entries)):
            model = model.for_frames(dim, self.frame_rate or USUAL_FRAME_RATE)
        sizes: dict[str, Any] = {"components": self.components, "rank": self.rank}
        given: Any = {name: int(size) for name, size in sizes.items() if size is not None}
        require(not given or self.extractor is None, "a fitted extractor's sizes cannot change")
        streams = [replace(stream, **given) for stream in model.streams]
        return replace(config, model=replace(model, streams=streams))

    def _given(self) -> Extractor | None:
        saved = self.extractor
        return load_extractor(saved) if isinstance(saved, str | Path) else saved


class IVectorTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    """Turns each row of `X`, a file or a waveform, into its i-vector.

    Args:
        config: The config, in any form that `fit_extractor` takes.
        components: The number of Gaussians in every stream's UBM, in place of the config's.
        rank: The length of every stream's i-vector, in place of the config's.
        extractor: A fitted extractor, or its folder. `fit` then learns nothing.
        sample_rate: The rate in hertz of waveforms that come without one.
        frame_rate: If this is given, arrays are precomputed frames, with so many in a second.
        random_state: The seed.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        given = self._given()
        rows = self._rows(X, given.config.frame_dim if given else 0)
        config = self._settings(rows)
        self.extractor_ = given or fit_extractor(rows, None, config, self.random_state)
        self._n_features_out = self.extractor_.out_features
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The i-vectors, `(rows, out_features)`."""
        check_is_fitted(self)
        vectors = embed(self.extractor_, self._rows(X, self.extractor_.config.frame_dim))
        return torch.stack(list(vectors.values())).numpy()


class IVectorClassifier(ClassifierMixin, _Estimator):
    """The model that `train` fits, without its tracker. `y` holds classes, or rows of 0 and 1.

    Args:
        config: The config, in any form that `train` takes.
        components: The number of Gaussians in every stream's UBM, in place of the config's.
        rank: The length of every stream's i-vector, in place of the config's.
        extractor: A fitted extractor to start from, or its folder.
        sample_rate: The rate in hertz of waveforms that come without one.
        frame_rate: If this is given, arrays are precomputed frames, with so many in a second.
        random_state: The seed.
    """

    def fit(self, X: Any, y: Any) -> Self:
        given, kind = self._given(), type_of_target(y)
        rows = self._rows(X, given.config.frame_dim if given else 0)
        self.multilabel_ = kind == "multilabel-indicator"
        require(self.multilabel_ or kind in ("binary", "multiclass"), f"y is {kind}, not classes")
        if self.multilabel_:
            present = np.asarray(y) > 0
            self.classes_ = np.arange(present.shape[1])
        else:
            self.classes_ = np.unique(y)
            present = np.ravel(y)[:, None] == self.classes_
        require(len(present) == len(rows.entries), "X and y differ in their numbers of rows")
        require(present.any(0).all() and present.shape[1] > 1, "y needs two classes, all in use")
        names = self.classes_.astype(str)
        labelled = [
            entry._replace(labels=tuple(names[row].tolist()))
            for entry, row in zip(rows.entries, present, strict=True)
        ]
        config = self._settings(rows)
        config.model.task = "multi-label" if self.multilabel_ else "single-label"
        data = with_sources(Manifest(labelled))
        self.detector_ = train(data, None, config, self.random_state, extractor=given)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores `(rows, classes)`. For two exclusive classes, the second's lead `(rows,)`."""
        scores = self._scores(X)
        binary = len(self.classes_) == 2 and not self.multilabel_
        return scores[:, 1] - scores[:, 0] if binary else scores

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return (scores > 0).astype(int) if self.multilabel_ else self.classes_[scores.argmax(1)]

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        tagged = tag(self.detector_, self._rows(X, self.detector_.config.frame_dim))
        return np.array([[x.scores[name] for name in self.classes_.astype(str)] for x in tagged])
