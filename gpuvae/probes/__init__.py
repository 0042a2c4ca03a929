"""Probes: classifiers and regressors that predict a target from features.

To add a probe, write a module in this package and register it in `PROBES` and in
`config.components.PROBE_NEEDS_TIME`.
"""

from gpuvae.config.components import LINEAR_PROBE
from gpuvae.probes import knn, lstm, ridge, svm
from gpuvae.probes.base import Probe

PROBES: dict[str, Probe] = {
    LINEAR_PROBE: ridge.RIDGE,
    "svm": svm.SVM,
    "msvm": svm.MEAN_SVM,
    "knn": knn.KNN,
    "mknn": knn.MEAN_KNN,
    "lstm": lstm.LSTM,
}
