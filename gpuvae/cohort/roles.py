"""Infer the role of each column of a participants table from its header and its values."""

import enum
import re
import unicodedata

import numpy as np
import pandas as pd

from gpuvae.cohort import numeric_parsing
from gpuvae.cohort.table_reader import normalize_column_name


class Role(enum.StrEnum):
    """What a column, or a measurement of the scans, describes."""

    ID = "id"
    GROUP = "group"
    SESSION = "session"
    SITE = "site"
    EQUIPMENT = "equipment"
    MOTION = "motion"
    AGE = "age"
    SEX = "sex"
    HEAD_SIZE = "head size"
    ACQUISITION = "acquisition"
    SMOOTHNESS = "smoothness"
    LESION_VOLUME = "lesion volume"
    NONE = "none"


CATEGORICAL_ROLES = (Role.SITE, Role.EQUIPMENT, Role.SEX)

# UK Biobank's headers are field numbers: 21003-2.0, f.21003.2.0, p21003_i2 or age_f21003_2_0.
_BIOBANK_HEADER = re.compile(r"(?:.*_)??[fpxn]?_?(\d+)_\d_\d+|(?:.*_)?p(\d+)(?:_i\d)?(?:_a\d+)?")
_BIOBANK_FIELDS = {
    "31": "sex",
    "22001": "genetic sex",
    "34": "year of birth",
    "21003": "age",
    "21022": "age at recruitment",
    "54": "site",
    "25000": "head size",
    "26521": "etiv",
    "25741": "head motion",
    "25742": "task head motion",
}
_IMAGING_INSTANCE = re.compile(r".*(_2_\d+|_i2(_a\d+)?)")

# Each pattern is searched for in a header's words, which are separated by single spaces.
_HEADER_PATTERNS = {
    Role.SESSION: r"^((ses|session|visit)( ?(id|name|code|label|num|number|no))?"
    r"|(redcap )?event ?(name|id)|viscode( 2)?)$",
    Role.MOTION: r"\b(mean|avg|average|median) ?(fd|fwd|rms|relative rms)\b|\bfd (mean|avg|power"
    r"|jenkinson)\b|^m?fd$|frame ?wise ?displacement|(mean|head|avg) ?(motion|movement)"
    r"|^motion( mean| mm)?$|\brel(ative)? ?rms\b",
    Role.HEAD_SIZE: r"\b(e ?)?(tiv|icv|ticv)\b|intra ?cranial ?v|head ?(size|circ)|^v ?scaling$",
    Role.AGE: r"\b(pt)?(age|ages|alter|edad|idade|leeftijd)\b|\bage(at|in|y|mo)[a-z]*\b"
    r"|\b(scan|mri|interview)age\b|\byears old\b|\bbirth ?(year|yr)\b|\byear of birth\b|^yob$",
    Role.SEX: r"\b(pt)?(sex|gender|sexe|sexo|geschlecht|geslacht)\b|^(is )?(fe)?male$|^m f$",
    Role.EQUIPMENT: r"scanner|manufacturer|vendor|(field|fld) ?streng|serial ?n|software ?version"
    r"|\b(head ?)?coil\b|\b(protocol|batch|tesla|colprot|recon vrs)\b|\bstation ?name"
    r"|^(mri? )?(device|machine|magnet|system|sequence)( (id|name|model|type))?$",
    Role.SITE: r"\b(scan|study|imaging|mri)?(site|centre|center)(id|name|code|no|num)?\b"
    r"|\binstitution|^(scan |study )?(hospital|clinic|facility)( (id|name|code))?$",
}
# Words that turn a header into a variable of another individual, another time or a disease.
_EXCLUDED_WORDS = re.compile(
    r"\b(mother|father|m?aternal|paternal|mom|dad|parent|partner|spouse|sibling|caregiver|rater"
    r"|examiner|informant|onset|diagnosis|diagnosed|dx|death|injury|surgery|lesion|tumou?r|stroke"
    r"|injection|biopsy|pain|seizure|menarche|menopause|started|stopped|education|mental|brain"
    r"|predicted|estimated age|epigenetic|bone|gap|diff|difference|delta|adj|adjusted|corrected"
    r"|unadj|normed|normali[sz]ed|ratio|equivalent|score|hormone|orientation|identity|dysphoria"
    r"|drive|stay|days in|distance|deviation|treatment|therapy|stimulation|task protocol)s?\b"
)
# A header with only these words beside its keyword names the role unambiguously.
_NEUTRAL_WORDS = re.compile(
    r"at|in|of|scan|scanning|mri?|imaging|visit|session|interview|current|participant|subject|id"
    r"|name|years?|yrs?|y|months?|mos?|weeks?|days?|func|mean"
)
_VALUE_PATTERNS = {
    Role.SEX: r"m|f|male|female|man|woman|boy|girl",
    Role.SITE: r"(site|centre|center)[-_ ]?\w{1,3}",
    Role.EQUIPMENT: r".*(siemens|philips|toshiba|canon|prisma|skyra|verio|achieva|ingenia|signa\b"
    r"|mr750).*|ge( .*)?|(tim ?)?trio( ?tim)?|(1[.,]5|3|7)([.,]0)? ?t(esla.*)?|scanner[-_ ]?\w+",
}
_MIN_COMPLETENESS = 0.8  # of an age column with an unknown qualifier, which may be patients' only
_MAX_NUMERIC_CLASSES = 6
_MAX_SEX_CLASSES = 8
_MAX_UNCHECKED_CLASSES = 9


def split_header(name: str) -> str:
    """Return the lowercase words of the header `name`, separated by single spaces."""
    match = _BIOBANK_HEADER.fullmatch(normalize_column_name(name))
    if match and (description := _BIOBANK_FIELDS.get(match[1] or match[2])):
        # The suffix ranks the other instances after the imaging visit's.
        return (
            description
            if _IMAGING_INSTANCE.fullmatch(normalize_column_name(name))
            else f"{description} 0"
        )
    text = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text)
    return " ".join(re.findall(r"\d+|[^\W\d_]+", text.lower()))


def is_session_header(name: str) -> bool:
    """Return whether the header `name` says that its column holds sessions."""
    return bool(re.search(_HEADER_PATTERNS[Role.SESSION], split_header(name)))


def _count_qualifiers(words: str, role: Role) -> int:
    """Count the words that are neither the keyword of `role` nor neutral."""
    remainder = re.sub(_HEADER_PATTERNS[role], "", words).split()
    is_indirect = bool(re.search("birth|yob", words))
    return is_indirect + sum(not _NEUTRAL_WORDS.fullmatch(word) for word in remainder)


def _has_plausible_values(cells: pd.Series, role: Role, qualifier_count: int) -> bool:
    """Return whether `cells` are consistent with the `role` that their header suggests."""
    values = cells.dropna()
    distinct = values.unique()
    numbers = np.array([numeric_parsing.parse_quantity(cell)[0] for cell in distinct], dtype=float)
    is_numeric = 2 * int(np.isfinite(numbers).sum()) >= len(numbers)
    if role is Role.SEX:
        return len(distinct) <= _MAX_SEX_CLASSES
    if role in (Role.SITE, Role.EQUIPMENT):
        is_continuous = (numbers % 1 > 0).sum() > _MAX_NUMERIC_CLASSES
        max_class_count = len(values) // 2 if qualifier_count else len(values) - 1
        is_id_like = len(distinct) > max(max_class_count, _MAX_UNCHECKED_CLASSES)
        return not is_continuous and not is_id_like
    if role is Role.AGE:
        is_complete = not qualifier_count or len(values) >= _MIN_COMPLETENESS * len(cells)
        return is_complete and (is_numeric or len(distinct) <= _MAX_NUMERIC_CLASSES)
    return role is Role.SESSION or is_numeric


def infer_role(name: str, cells: pd.Series) -> tuple[Role, int]:
    """Infer the role of one column. Ids and groups are left to `groups.infer_groups`.

    Args:
        name: The column's header.
        cells: Its text cells, NA where missing.

    Returns:
        The role, and a rank among the columns of that role: the lowest names it most directly.
    """
    words = split_header(name)
    if _EXCLUDED_WORDS.search(words):
        return Role.NONE, 0
    for role, pattern in _HEADER_PATTERNS.items():
        if re.search(pattern, words):
            qualifier_count = _count_qualifiers(words, role)
            if _has_plausible_values(cells, role, qualifier_count):
                return role, qualifier_count
    distinct = cells.dropna().unique()
    for role, pattern in _VALUE_PATTERNS.items():
        if len(distinct) > 1 and all(re.fullmatch(pattern, c, re.IGNORECASE) for c in distinct):
            return role, len(words.split()) + 1
    return Role.NONE, 0


def can_be_site(name: str, role: Role) -> bool:
    """Return whether the column `name` holds sites, or the scanners as a proxy for them."""
    return role is Role.SITE or split_header(name) == "scanner"


def infer_roles(table: pd.DataFrame) -> dict[str, Role]:
    """Return the role of each column of a text table.

    Among the columns of one role, the most directly named comes first, then the most complete.
    """
    inferred = {str(name): infer_role(str(name), cells) for name, cells in table.items()}
    order = sorted(inferred, key=lambda name: (inferred[name][1], -table[name].count()))
    return {name: inferred[name][0] for name in order}


def find_role_column(table: pd.DataFrame, role: Role) -> str | None:
    """Return the header of the column that best fits `role` in a text table, or None."""
    return next((name for name, other in infer_roles(table).items() if other is role), None)


def find_site_column(table: pd.DataFrame) -> str | None:
    """Return the header of the site column of a text table, or else of its scanners, or None."""
    roles = {name: role for name, role in infer_roles(table).items() if can_be_site(name, role)}
    return min(roles, key=lambda name: roles[name] is not Role.SITE, default=None)
