"""Reading an R-style formula into terms. Nothing is evaluated here."""

import ast
import keyword
import re
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import patsy

from iqlearn.common import IQLearnWarning
from iqlearn.design import expression
from iqlearn.design.functions import FUNCTIONS, INSTEAD
from iqlearn.design.table import unknown_column

_TOKEN = re.compile(
    r"""(?P<quoted>`[^`]*`|Q\(\s*(?:'[^']*'|"[^"]*")\s*\))
      | (?P<string>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")
      | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?L?)
      | (?P<name>(?:[^\W\d]|\.)[\w.]*)
      | (?P<operator>%[a-z/*]*%|\*\*|[=!<>]=|&&|\|\||//|::|\S)""",
    re.VERBOSE,
)
_ALGEBRA = {"+", "-", "*", ":", "/", "**", "(", ")"}
_R_WORDS = {"TRUE": "True", "T": "True", "FALSE": "False", "F": "False", "as.factor": "factor"}
_R_OPERATORS = {"^": "**", "!": "not", "&&": "&", "||": "|"}
# Python's words have the precedence of R's symbols; Python's symbols bind tighter than "==".
_LOGICAL = {"&": "and", "|": "or"}
_ALIAS = re.compile(r"\b_(\d+)_\b")


@dataclass(frozen=True)
class Variable:
    """A column, or an expression in columns.

    ``code`` is Python that calls the columns ``_0_``, ``_1_`` and so on, so that no column name
    can clash with a function. It is ``None`` for a bare column. ``guards`` holds, for each column
    that stands only in branches of ``ifelse``, the code that says which rows need it.
    """

    label: str
    columns: tuple[Hashable, ...]
    code: str | None = None
    declared_factors: frozenset[Hashable] = field(default=frozenset(), compare=False)
    only_compared: frozenset[Hashable] = field(default=frozenset(), compare=False)
    guards: Mapping[Hashable, str] = field(default_factory=dict, compare=False)


Term = tuple[Variable, ...]


@dataclass(frozen=True)
class Formula:
    """A parsed formula. The intercept is the empty term."""

    text: str
    outcome: Variable | None
    terms: tuple[Term, ...]
    mentioned: frozenset[Hashable]
    has_nesting: bool


def bare(column: Hashable) -> Variable:
    return Variable(str(column), (column,))


def alias(position: int) -> str:
    return f"_{position}_"


def variables_of(terms: Iterable[Term]) -> list[Variable]:
    return list(dict.fromkeys(variable for term in terms for variable in term))


def columns_of(terms: Iterable[Term]) -> list[Hashable]:
    return list(dict.fromkeys(name for each in variables_of(terms) for name in each.columns))


def parse_formula(
    text: str,
    columns: Iterable[Hashable],
    functions: Collection[str] = (),
    *,
    not_in_dot: Collection[Hashable] = (),
) -> Formula:
    """Parse ``text``. A dot stands for every column but the outcome's and ``not_in_dot``."""
    left, right = (_tokenize(side) for side in split_sides(text))
    reader = _Reader(dict.fromkeys(columns), {*FUNCTIONS, *functions})
    outcome = reader.variable(left) if left else None
    excluded = {*not_in_dot, *(outcome.columns if outcome else ())}
    terms, variables = reader.terms(right, excluded)
    mentioned = columns_of([tuple(variables), (outcome,) if outcome else ()])
    has_nesting = any(atom[0].text == "/" for atom in _atoms(right))
    return Formula(text, outcome, terms, frozenset(mentioned), has_nesting)


def split_sides(text: str) -> tuple[str, str]:
    if not isinstance(text, str):
        raise TypeError(f"A formula must be a string, such as 'y ~ x', not {text!r}.")
    for token in _TOKEN.finditer(text):
        if token.group() == "~":
            return text[: token.start()].strip(), text[token.end() :].strip()
    return "", text.strip()


def update_formula(old: str, new: str) -> str:
    """As in R's ``update``: a dot in ``new`` stands for that side of ``old``."""
    old_left, old_right = split_sides(old)
    new_left, new_right = split_sides(new)

    def fill(side: str, previous: str) -> str:
        return _TOKEN.sub(lambda token: previous if token.group() == "." else token.group(), side)

    return f"{fill(new_left, old_left) or old_left} ~ {fill(new_right, f'({old_right})')}".strip()


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str

    @property
    def name(self) -> str:
        if self.kind != "quoted":
            return self.text
        return self.text[1:-1] if self.text[0] == "`" else self.text[2:-1].strip()[1:-1]


def _tokenize(text: str) -> list[_Token]:
    tokens = []
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match.group()
        if kind == "operator" and word in INSTEAD:
            raise ValueError(f"{word} is not supported. Write {INSTEAD[word]}.")
        word = word.removesuffix("L") if kind == "number" else word
        tokens.append(_Token(kind, _R_OPERATORS.get(word, word)))
    return tokens


@dataclass(frozen=True)
class _Reader:
    columns: dict[Hashable, None]
    functions: set[str]

    def terms(
        self, tokens: list[_Token], not_in_dot: set[Hashable]
    ) -> tuple[tuple[Term, ...], list[Variable]]:
        """Swap each variable for a placeholder, and leave the algebra of terms to patsy."""
        placeholders: dict[Variable, str] = {}

        def placeholder(variable: Variable) -> str:
            return placeholders.setdefault(variable, alias(len(placeholders)))

        words = []
        atoms = list(_atoms(tokens))
        for atom, after in zip(atoms, [*atoms[1:], [_Token("operator", "")]], strict=False):
            first = atom[0]
            if first.kind != "operator" and after[0].kind != "operator":
                raise ValueError(
                    f"no operator stands between {first.text!r} and {after[0].text!r}. Put a "
                    "column name with spaces or a leading digit in backticks: `body mass`."
                )
            if first.text == ".":
                rest = [name for name in self.columns if name not in not_in_dot]
                words.append(_balanced_sum([placeholder(bare(name)) for name in rest]))
            elif first.kind in ("name", "quoted"):
                variable = self.variable(atom)
                words.append(placeholder(variable))
                if after[0].text == "**":
                    _warn_bare_power(variable.label)
            elif first.kind == "number" or first.text in _ALGEBRA:
                words.append(first.text)
            else:
                raise ValueError(
                    f"{first.text} has no meaning between terms. Put arithmetic and comparisons "
                    "inside I(...), and unusual column names in backticks. Random effects are "
                    "not supported."
                )
        try:
            parsed = patsy.ModelDesc.from_formula("~ " + " ".join(words).replace("+ -", "-"))
        except patsy.PatsyError as error:
            raise ValueError(f"the formula cannot be read: {error.message}.") from None
        variables = {name: variable for variable, name in placeholders.items()}
        if any(each.code not in variables for term in parsed.rhs_termlist for each in term.factors):
            raise ValueError("the formula cannot be read: an operator is missing.")
        terms = [tuple(variables[f.code] for f in term.factors) for term in parsed.rhs_termlist]
        return tuple(terms), list(placeholders)

    def variable(self, tokens: list[_Token]) -> Variable:
        if len(tokens) == 1:
            return bare(self._column(tokens[0].name))
        used: list[Hashable] = []
        following = [token.text for token in tokens[1:]] + [""]
        words = [self._word(t, after, used) for t, after in zip(tokens, following, strict=True)]

        def with_names(code: str) -> str:
            return _ALIAS.sub(lambda match: str(used[int(match[1])]), code)

        try:
            tree = ast.parse(" ".join(_LOGICAL.get(word, word) for word in words), mode="eval")
            label = with_names(patsy.EvalFactor(" ".join(words)).name())
        except (SyntaxError, patsy.PatsyError):
            raise ValueError(
                f"{with_names(' '.join(words))!r} cannot be read. Put unusual column names in "
                "backticks, and write sequences as lists: [1, 2, 3]."
            ) from None
        if not used:
            raise ValueError(f"{label} uses no column of the data.")
        roles = expression.roles(tree, {alias(i): name for i, name in enumerate(used)})
        return Variable(label, tuple(used), expression.as_in_r(tree), *roles)

    def _word(self, token: _Token, after: str, used: list[Hashable]) -> str:
        def refer(name: str) -> str:
            if self._column(name) not in used:
                used.append(name)
            return alias(used.index(name))

        name = token.name
        if token.kind not in ("name", "quoted") or after == "=":
            return token.text
        if token.kind == "quoted" or (name in self.columns and after != "("):
            return refer(name)
        name = _R_WORDS.get(name, name)
        owner, dot, attribute = name.partition(".")
        is_known = owner in self.functions and (after == "(" or not _needs_call(name))
        if is_known or keyword.iskeyword(name) or not owner:
            return name
        if name in INSTEAD and (after == "(" or name.startswith(("NA", "contr."))):
            raise ValueError(f"{name} is not supported. Write {INSTEAD[name]}.")
        if after != "(":
            return refer(name)
        if dot and owner in self.columns:
            return f"{refer(owner)}.{attribute}"
        raise ValueError(
            f"{name}() is not a known function. Use NumPy's, as in np.tanh(x), or pass your own "
            f"with functions={{{owner!r}: ...}}."
        )

    def _column(self, name: str) -> str:
        if name not in self.columns:
            raise ValueError(unknown_column(name, self.columns))
        return name


def _needs_call(name: str) -> bool:
    """Whether ``name`` without brackets is more likely a mistyped column than the function."""
    return name in FUNCTIONS and not isinstance(FUNCTIONS[name], type)


def _atoms(tokens: list[_Token]) -> Iterator[list[_Token]]:
    """Group each call with its arguments; every other token stands alone."""
    atom: list[_Token] = []
    depth = 0
    for token, after in zip(tokens, [*(each.text for each in tokens[1:]), ""], strict=False):
        atom.append(token)
        if len(atom) > 1:
            depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
        if depth == 0 and not (atom[0].kind == "name" and after in ("(", "[")):
            yield atom
            atom = []
    if atom:
        raise ValueError(f"a bracket after {atom[0].text!r} is never closed.")


def _balanced_sum(words: list[str]) -> str:
    """A sum nested by halves: patsy recurses once per level, and a dot may mean thousands."""
    if len(words) < 2:
        return words[0] if words else "1"
    half = len(words) // 2
    return f"({_balanced_sum(words[:half])} + {_balanced_sum(words[half:])})"


def _warn_bare_power(label: str) -> None:
    warnings.warn(
        f"In a formula, {label}^2 means just {label}, as in R. For the square, write I({label}^2).",
        IQLearnWarning,
        stacklevel=2,
    )
