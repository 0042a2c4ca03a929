"""Describe targets, their metrics and their confounds, for runs' and predictions' methods."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpuvae.cohort.table_reader import normalize_column_name
from gpuvae.cohort.variables import Variable
from gpuvae.reporting.prose import capitalize, join_sentences, join_with_and

_CONFOUND_NAMES = {
    "mean_fd": "mean framewise displacement",
    "frames": "scan length",
    "TR": "repetition time",
    "coverage": "brain coverage",
    "grid": "image geometry",
    "smoothness": "image smoothness",
    "frame smoothness": "the smoothness of single time points",
}
_MAX_NAMED_TARGETS = 8


def name_targets(targets: Sequence[Variable]) -> str:
    """List the names of `targets`, or count them if there are many."""
    if len(targets) > _MAX_NAMED_TARGETS:
        return f"{len(targets)} outcomes"
    return join_with_and([target.name for target in targets])


def describe_metrics(targets: Sequence[Variable]) -> str:
    """Name the primary metric of each type of target in `targets`."""
    metrics = {
        "classification by the area under the receiver operating characteristic curve (AUC)": any(
            target.classes for target in targets
        ),
        "regression by the mean absolute error": not all(target.classes for target in targets),
    }
    first, *others = [phrase for phrase, is_used in metrics.items() if is_used]
    return capitalize(", and ".join([first.replace(" by ", " was assessed by "), *others])) + "."


def name_confounds(names: Sequence[str]) -> str:
    """List the confounds `names`, with those that are measured from scans spelled out."""
    return join_with_and([_CONFOUND_NAMES.get(name, name) for name in names])


def describe_confounds(confounds_by_target: Mapping[str, Sequence[Variable]]) -> str:
    """Name the confounds of all targets, and the targets that were not adjusted for some."""
    names_by_target = {
        target: [confound.name for confound in confounds]
        for target, confounds in confounds_by_target.items()
    }
    longest_first = sorted(names_by_target.values(), key=len, reverse=True)
    names = list(dict.fromkeys(name for entry in longest_first for name in entry))
    if not names:
        return "No confounds were adjusted for."
    targets_by_omission = defaultdict(list)
    is_own_confound = False
    for target, own_names in names_by_target.items():
        omitted = [name for name in names if name not in own_names]
        others = tuple(
            n for n in omitted if normalize_column_name(n) != normalize_column_name(target)
        )
        is_own_confound |= len(others) < len(omitted)
        targets_by_omission[others].append(target)
    listing = name_confounds(names)
    sentence = (
        f"The only confound considered was {listing}"
        if len(names) == 1
        else f"The confounds considered were {listing}"
    )
    exceptions = [
        f"The analysis of {join_with_and(targets)} omitted {name_confounds(omitted)}."
        for omitted, targets in targets_by_omission.items()
        if omitted
    ]
    own = "; no outcome was adjusted for itself" if is_own_confound else ""
    return join_sentences(f"{sentence}{own}.", *exceptions)
