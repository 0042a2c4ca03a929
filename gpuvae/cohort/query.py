"""Select participants with `--where` expressions and `--exclude` lists."""

import ast
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from gpuvae.cohort.categories import normalize_labels
from gpuvae.cohort.id_matching import match_ids, normalize_id, read_ids
from gpuvae.cohort.numeric_parsing import parse_number
from gpuvae.cohort.table_reader import find_column
from gpuvae.cohort.variables import read_column, require_column
from gpuvae.errors import CohortError, format_truncated_list

log = logging.getLogger(__name__)

MAX_EXPRESSION_LENGTH = 10_000  # characters
# pandas would also call functions and read attributes, so only these reach it.
_LOGICAL_NODES = (ast.BoolOp, ast.And, ast.Or, ast.BitAnd, ast.BitOr, ast.Not, ast.Invert)
_COMPARISON_NODES = (
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn),
    *(ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple),
    *(ast.UnaryOp, ast.USub, ast.BinOp, ast.Add, ast.Sub, ast.Div),
)
_SYNTAX_HINT = "Expected comparisons, as in \"group == 'control' and 18 <= age < 65\"."


def _find_equality_operands(tree: ast.AST) -> dict[str, set[float]]:
    """Map each name in `tree` to the numbers that it is compared with by == or !=."""
    numbers_by_name = defaultdict(set)
    for node in ast.walk(tree):
        match node:
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [value]):
                numbers_by_name[name].add(parse_number(ast.unparse(value)))
    return numbers_by_name


class _ComparisonEvaluator(ast.NodeTransformer):
    """Replaces each comparison by the name of its result in `results`, which is NA for NA cells."""

    def __init__(self, table: pd.DataFrame, quoted: dict[str, str], id_column: str) -> None:
        self._table = table.assign(participant_id=table.index.astype(str))
        self._ids = table[id_column]
        self._id_names = (id_column, "participant_id")
        self._quoted = quoted
        self._allowed_values: dict[str, set[float]] = {}
        self.results: dict[str, pd.Series] = {}

    def visit_Expression(self, node: ast.Expression) -> ast.AST:
        for name, numbers in _find_equality_operands(node).items():
            self._allowed_values.setdefault(self._quoted.get(name, name), set()).update(numbers)
        return self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, (*_LOGICAL_NODES, ast.Expression, ast.UnaryOp, ast.BinOp)):
            raise ValueError(f"'{ast.unparse(node)}' is not a comparison")
        return super().generic_visit(node)

    def _read_operand(self, name: str, constants: list[ast.Constant]) -> pd.Series:
        """Return column `name` as numbers or label keys, and convert `constants` to match."""
        if find_column(self._table, name) in self._id_names:
            for constant in constants:
                constant.value = normalize_id(str(constant.value))
            return self._ids.map(normalize_id, na_action="ignore")
        header = require_column(self._table, name, "column")
        column = read_column(self._table, header, allowed_values=self._allowed_values.get(name, ()))
        labels = column.decode_values(column.values)
        cells = pd.Series(labels, index=list(map(int, column.sample_ids))).reindex(
            self._table.index
        )
        numbers = pd.to_numeric(cells, errors="coerce")
        if numbers.count() == cells.count():
            for constant in constants:
                constant.value = float(str(constant.value))
            return numbers
        literals = [str(constant.value) for constant in constants]
        keys = normalize_labels([*column.classes, *literals])
        key_by_label = dict(zip([*column.classes, *literals], keys, strict=True))
        for constant, text in zip(constants, literals, strict=True):
            constant.value = key_by_label[text]
            if constant.value not in keys[: len(column.classes)]:
                raise ValueError(
                    f"no participant's '{name}' is '{text}'. Found: "
                    f"{format_truncated_list(column.classes)}"
                )
        return cells.map(key_by_label)

    def visit_Compare(self, node: ast.Compare) -> ast.Name:
        parts = list(ast.walk(node))
        if not all(isinstance(part, _COMPARISON_NODES) for part in parts):
            raise ValueError(f"'{ast.unparse(node)}' may hold only columns, values, +, - and /")
        constants = [part for part in parts if isinstance(part, ast.Constant)]
        columns: dict[str, pd.Series] = {}
        for name in (part for part in parts if isinstance(part, ast.Name)):
            text = self._quoted.get(name.id, name.id)
            if name in node.comparators and not find_column(self._table, text):
                raise ValueError(f"{text} is not a column. If it is a value, write '{text}'")
            values = self._read_operand(text, constants)
            name.id = f"column_{len(columns)}"
            columns[name.id] = values
        if not columns:
            raise ValueError(f"'{ast.unparse(node)}' names no column")
        complete_rows = pd.DataFrame(columns).dropna()
        result = pd.Series(complete_rows.eval(ast.unparse(node), engine="python"), dtype="boolean")
        label = f"result_{len(self.results)}"
        self.results[label] = result.reindex(self._table.index)
        return ast.Name(label)


def evaluate_query(
    table: pd.DataFrame, expression: str, id_column: str, option: str = "--where"
) -> np.ndarray:
    """Evaluate `expression` on each row of a text table. Missing cells never make it true.

    Args:
        expression: Comparisons of columns in pandas query syntax.
        option: The command-line option to name in errors.

    Returns:
        A boolean array with shape (n_rows,).

    Raises:
        CohortError: The expression is invalid, or no row satisfies it.
    """
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise CohortError(f"{option} is past the limit of {MAX_EXPRESSION_LENGTH:,} characters.")
    quoted: dict[str, str] = {}

    def replace_quoted_name(match: re.Match[str]) -> str:
        quoted[f"quoted_{len(quoted)}"] = match[1]
        return f"quoted_{len(quoted) - 1}"

    comparisons = _ComparisonEvaluator(table, quoted, id_column)
    try:
        tree = ast.parse(re.sub(r"`([^`]+)`", replace_quoted_name, expression.strip()), mode="eval")
        logic = ast.unparse(comparisons.visit(tree))
        result = pd.Series(pd.DataFrame(comparisons.results).eval(logic, engine="python"))
    except (SyntaxError, ValueError, TypeError, NotImplementedError, RecursionError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise CohortError(
            f'{option} "{expression}" cannot be used: {cause}. {_SYNTAX_HINT}'
        ) from error
    if not result.any():
        raise CohortError(f'No participant with a scan meets {option} "{expression}".')
    return result.fillna(False).to_numpy(dtype=bool)


def resolve_excluded_ids(source: str | tuple[str, ...], participant_ids: Iterable[str]) -> set[str]:
    """Return the `participant_ids` that `source`, a file path or a tuple of ids, lists.

    Raises:
        CohortError: `source` lists ids, but none matches. Partial mismatches are only logged.
    """
    labels = read_ids(Path(source)) if isinstance(source, str) else list(source)
    matches = match_ids(labels, participant_ids)
    unknown = [label for label in labels if label not in matches]
    if unknown and not matches:
        raise CohortError(
            f"No id that is to be excluded is in the cohort: {format_truncated_list(unknown)}."
        )
    if unknown:
        log.warning(
            "These ids are to be excluded, but are not in the cohort: %s.",
            format_truncated_list(unknown),
        )
    return set(matches.values())
