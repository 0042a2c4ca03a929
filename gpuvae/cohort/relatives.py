"""Link a new cohort's participants to their relatives in a training cohort."""

from collections.abc import Iterable

import pandas as pd

from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.cohort.groups import assign_groups
from gpuvae.cohort.table_reader import find_column
from gpuvae.config.recipe import load_recipe


class Kinship:
    """The joint groups of two cohorts, from their family columns and their separate groups.

    The tables are joined before groups are inferred, since a family id may occur once in each.
    `split.group=none` in the new design's recipe declares that equal ids are coincidental.
    """

    def __init__(self, training: StudyDesign, new: StudyDesign) -> None:
        # The cohorts may use one id for two participants, so they are numbered instead.
        self._training_keys = {name: str(n) for n, name in enumerate(training.participant_ids)}
        start = len(self._training_keys)
        self._new_keys = {name: str(n) for n, name in enumerate(new.participant_ids, start)}
        tables = []
        linked_sets = []
        for design, keys in ((training, self._training_keys), (new, self._new_keys)):
            table = design.table.rename(columns=lambda c: find_column(training.table, c) or c)
            table = table.loc[:, ~table.columns.duplicated()]
            tables.append(table.assign(participant_id=table["participant_id"].map(keys)))
            members = pd.Series(keys).groupby(pd.Series(design.group_ids)).agg(list)
            linked_sets += members.tolist()
        combined = pd.concat(tables, ignore_index=True).astype("string")
        scans = build_scan_table({"person": key} for key in combined["participant_id"].unique())
        group_column = new.recipe.split.group or training.recipe.split.group
        recipe = load_recipe(training.recipe, {"split.group": group_column})
        joint = pd.Series(StudyDesign(combined, scans, recipe).drop_absent_settings().group_ids)
        linked_sets += joint.index.to_series().groupby(joint).agg(list).tolist()
        self._group_ids = assign_groups(joint.index, linked_sets)

    def find_relatives(self, training_ids: Iterable[str], new_ids: Iterable[str]) -> list[str]:
        """Return the new participants who share a group with `training_ids` or with `new_ids`."""
        keys = [*map(self._training_keys.get, training_ids), *map(self._new_keys.get, new_ids)]
        groups = {self._group_ids[key] for key in keys if key is not None}
        return [name for name, key in self._new_keys.items() if self._group_ids[key] in groups]
