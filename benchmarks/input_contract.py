"""Count the valid, held-out participants that the input contract rejects, without training.

python -m benchmarks.input_contract DATA_OR_STORE [--column age]
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold

import gpuvae as gv
from gpuvae import io
from gpuvae.store.contract import ColumnContract, InputContract, validate_inputs
from gpuvae.store.space import VolumeSpace


def _restrict_mask(store, contract, training_ids):
    """Return `contract` with the mask that the training lesions alone would give."""
    is_covered = np.zeros(store.space.n_voxels, bool)
    for index in store.roster.get_scan_indices(training_ids):
        lesion = store.means[store.scans[index].row]
        is_covered |= lesion > 0.1 * lesion.max()
    mask = store.space.mask.copy()
    mask[mask] = is_covered
    return replace(contract, space=VolumeSpace(store.space.grid, mask))


def count_rejections(store, columns, fold_count):
    """Count the held-out participants rejected for each reason, over `fold_count` folds."""
    design = store.roster.build_design(store.recipe)
    rows = design.get_rows(by_visit=False)
    participant_ids = rows["participant_id"].to_numpy()
    counts = Counter()
    for train_indices, test_indices in KFold(fold_count, shuffle=True, random_state=0).split(
        participant_ids
    ):
        contract = InputContract.fit(store, participant_ids[train_indices], store.recipe)
        if store.recipe.prepare.values == "sparse":
            contract = _restrict_mask(store, contract, participant_ids[train_indices])
        scan_reasons = validate_inputs(contract, store).rejection_reasons
        reasons = {
            scan.person: reason
            for scan, reason in zip(store.scans, scan_reasons, strict=True)
            if reason
        }
        for name in columns:
            variable = design.read_variable(name)
            values = variable.values[np.isin(variable.sample_ids, participant_ids[train_indices])]
            column = ColumnContract.fit(rows, name, variable.classes, values).read(rows)
            reasons |= {
                participant_id: reason
                for participant_id, reason in zip(
                    participant_ids, column.rejection_reasons, strict=True
                )
                if reason
            }
        counts.update(
            reasons[name][:60] for name in participant_ids[test_indices] if name in reasons
        )
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--column", action="append", default=[])
    arguments = parser.parse_args()
    with io.create_temporary_directory() as directory:
        is_store = io.read_artifact_type(arguments.data) == "store"
        store = (
            gv.Store(arguments.data)
            if is_store
            else gv.prepare(gv.read_cohort(arguments.data), directory)
        )
        participant_count = len(store.roster.people)
        for fold_count in (5, 2):
            counts = count_rejections(store, arguments.column, fold_count)
            total = counts.total()
            rate = total / participant_count
            print(f"{fold_count} folds: {total} of {participant_count} ({rate:.1%}) {dict(counts)}")


if __name__ == "__main__":
    main()
