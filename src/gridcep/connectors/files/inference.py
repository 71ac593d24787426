"""Decides the columns of an input from the surveys of its files, and the converters for reading them."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import pyarrow as pa

from gridcep.connectors.files.survey import Survey
from gridcep.formats.chunks import PLAIN_WHOLE
from gridcep.formats.converters import Converter
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Kind, Profile, Sign, fallback_type, type_of
from gridcep.formats.values.arrays import as_text, cell
from gridcep.formats.values.conversion import ParseOptions, convert, find_name, language_type
from gridcep.formats.values.events import stored_fields
from gridcep.formats.values.times import JOINED_TIME
from gridcep.model.errors import DataError, Place, suggestion
from gridcep.model.types import BIGINT, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP, is_number
from gridcep.plan.basic import Source

_TIME_NAME = r"(?i)_?(ts|time|timestamp|datetime|epoch|event_?time)"
_LISTED = 12
# Fewer unreadable times than this are bad rows, not a sign of the wrong column.
_ENOUGH = 10
_WITH_THREE = (Kind.POINT_AND_THREE, Kind.COMMA_AND_THREE)
_OPEN = "and nothing in the file settles it. Set"

# A value with its line, and what is wrong with it.
_Doubt: TypeAlias = tuple[tuple[str, int], str]


class Inference:
    def __init__(self, surveys: Sequence[Survey], options: ReadOptions) -> None:
        self._surveys = surveys
        self._options = options
        self.declared: Sequence[str] = ()
        # These are cleared whenever more has been surveyed.
        self._types: dict[str, pa.DataType] = {}
        self._converters: tuple[object, list[list[Converter]]] | None = None
        # What the files of one layout agree on for a column.
        self._agreements: dict[tuple[object, ...], str | None] = {}

    def schema(self, time_column: str | None, needs_real_time: bool) -> pa.Schema:
        self._types = self._types or {name: self._type(name) for name in self._names()}
        types = dict(self._types)
        pair = next(filter(None, (survey.date_and_clock for survey in self._surveys)), None)
        if pair and find_name(JOINED_TIME, types) is None:
            types[JOINED_TIME] = TIMESTAMP
        time_name = find_name(time_column, types) if time_column else None
        if needs_real_time and not time_column and TIMESTAMP not in types.values():
            time_name = next((name for name in types if re.fullmatch(_TIME_NAME, name)), None)
            time_name = time_name or next((name for name in types if types[name] == DATE), None)
        if time_name and (
            time_name in (pair or ()) or self._is_time(time_name, types[time_name], needs_real_time)
        ):
            types[time_name] = TIMESTAMP
        if time_column and not time_name:
            for survey in self._surveys:
                if survey.format.nameless:
                    raise _lacks(survey, time_column)
        return pa.schema(types.items())

    def fallback(self, name: str) -> pa.DataType | None:
        return fallback_type(self._profiles(name))

    def converters(self, source: Source) -> list[list[Converter]]:
        """For each file, one for each column."""
        fields = stored_fields(source)
        question = (fields, source.time_column, source.declared, self.declared)
        if self._converters is None or self._converters[0] != question:
            found = [[self._converter(survey, field, source) for field in fields] for survey in self._surveys]
            self._converters = question, found
        return list(self._converters[1])

    def settle_doubts(self, source: Source) -> None:
        """Reads whole files where a sample leaves a spelling open."""
        for widely in (False, True):
            for survey, converters in zip(self._surveys, self.converters(source), strict=True):
                if unsure := [
                    converter.column for converter in converters if self._is_unsure(survey, converter, source)
                ]:
                    self._cover(survey, None if widely else unsure)
            if all(survey.is_complete for survey in self._surveys):
                break

    def check(self, source: Source) -> None:
        """Fails for a column that is absent, or whose spelling is still open."""
        for survey, converters in zip(self._surveys, self.converters(source), strict=True):
            for converter in converters:
                if doubt := self._doubt(survey, converter, source):
                    raise doubt

    def cover(self, source: Source, shaken: Collection[str]) -> None:
        """Surveys every row of the columns in use, but for those that are plainly text."""
        for survey, converters in zip(self._surveys, self.converters(source), strict=True):
            doubtful = [each for each in converters if each.target.type != TEXT or each.target.name in shaken]
            self._cover(survey, [None, *(converter.column for converter in doubtful if converter.tentative)])

    def cover_all(self) -> None:
        for survey in self._surveys:
            if not survey.format.has_types:
                self._cover(survey, None)

    def _cover(self, survey: Survey, names: Collection[str | None] | None) -> None:
        survey.cover(names)
        self._types, self._converters, self._agreements = {}, None, {}

    def _names(self) -> list[str]:
        names: list[str] = []
        for survey in self._surveys:
            earlier = dict.fromkeys(names)
            names += [name for name in survey.names if find_name(name, earlier) is None]
        return names

    def _holders(self, name: str) -> list[tuple[Survey, str]]:
        return [(survey, found) for survey in self._surveys if (found := survey.locate(name, self.declared))]

    def _type(self, name: str) -> pa.DataType:
        holders = self._holders(name)
        own = {language_type(each.own_types[column]) if each.own_types else None for each, column in holders}
        if len(own) == 1 and None not in own:
            return own.pop()
        return type_of(self._profiles(name), quoted=all(survey.format.quotes_text for survey, _ in holders))

    def _profiles(self, name: str) -> list[tuple[Profile, str]]:
        """The column's profile and decimal mark in each file."""
        return [
            (each.profile(column), self._decimal(each, column) or ".") for each, column in self._holders(name)
        ]

    def _is_time(self, name: str, kind: pa.DataType, needs_real_time: bool) -> bool:
        if kind in (TIMESTAMP, DATE, NULL) or kind == BIGINT:
            return kind != BIGINT or needs_real_time or self._options.epoch_unit is not None
        if needs_real_time:
            return kind in (DOUBLE, TEXT)
        return any(
            _reads_as_time(survey.profile(column), self._parsing(survey, column, False))
            for survey, column in self._holders(name)
        )

    def _decimal(self, survey: Survey, column: str) -> str | None:
        if (own := survey.decimal(column)) or not survey.profile(column).count(*_WITH_THREE):
            return own
        return self._agreed(Survey.decimal, survey, column)

    def _date_order(self, survey: Survey, column: str) -> str | None:
        if (own := survey.date_order(column)) or not survey.profile(column).signs[Sign.EITHER_FIRST]:
            return own
        if not survey.covers(column):
            return None
        return self._agreed(Survey.date_order, survey, column)

    def _agreed(
        self, question: Callable[[Survey, str], str | None], survey: Survey, column: str
    ) -> str | None:
        key = (question, column, *survey.names)
        if key not in self._agreements:
            answers = {question(other, column) for other in self._surveys if other.names == survey.names} - {
                None
            }
            self._agreements[key] = answers.pop() if len(answers) == 1 else None
        return self._agreements[key]

    def _parsing(self, survey: Survey, column: str, exact: bool) -> ParseOptions:
        options = self._options
        decimal, order = self._decimal(survey, column), self._date_order(survey, column)
        return ParseOptions(options.timezone, decimal or ".", order, options.epoch_unit, exact)

    def _converter(self, survey: Survey, target: pa.Field, source: Source) -> Converter:
        column, clock = survey.locate(target.name, self.declared), None
        if target.type == TIMESTAMP and (pair := survey.date_and_clock):
            is_time = target.name in (source.time_column, JOINED_TIME)
            if (is_time and column in (None, pair[0])) or column == pair[1]:
                column, clock = pair
        if column is None:
            return Converter(target, None, tentative=not survey.covers(None))
        profile, exact = survey.profile(column), not source.declared
        tentative = not survey.covers(column)
        if survey.format.has_types:
            tentative &= survey.own_types[column] == TEXT and target.type != TEXT
        if target.type == TEXT:
            has_ids = profile.count(Kind.DIGITS, Kind.CODE) > 0 or survey.format.quotes_text
            return Converter(
                target, column, ParseOptions(exact=exact), tentative=tentative and exact, has_ids=has_ids
            )
        parsing = self._parsing(survey, column, exact)
        parse_as = TEXT
        if target.type == DOUBLE and parsing.decimal == ".":
            parse_as = DOUBLE
        elif target.type == BIGINT:
            parse_as = PLAIN_WHOLE
        elif target.type == TIMESTAMP and not clock:
            parse_as = profile.iso_type or _epoch_type(profile, parsing)
        return Converter(target, column, parsing, clock, parse_as, tentative)

    def _is_unsure(self, survey: Survey, converter: Converter, source: Source) -> bool:
        if converter.column is None:
            return not survey.format.has_fixed_columns and source.declared
        if converter.target.type == DOUBLE and survey.format.separator == ";":
            return survey.decimal(converter.column) is None
        return self._doubt(survey, converter, source) is not None

    def _doubt(self, survey: Survey, converter: Converter, source: Source) -> DataError | None:
        if converter.column is None:
            name = converter.target.name
            needed = name == source.time_column or (source.declared and survey.format.has_fixed_columns)
            absent = needed or (source.declared and not self._holders(name))
            return _lacks(survey, name) if absent and survey.names else None
        kind, profile = converter.target.type, survey.profile(converter.column)
        doubt = None
        if kind in (TIMESTAMP, DATE):
            doubt = _time_doubt(profile, converter)
        elif (is_number(kind) or kind == INTERVAL) and self._decimal(survey, converter.column) is None:
            doubt = _decimal_doubt(profile, survey.format.separator)
        if doubt is None:
            return None
        (value, line), problem = doubt
        return DataError(
            f'"{value[:60]}" in column {converter.column} {problem}', Place(survey.stored.label, line)
        )


def _decimal_doubt(profile: Profile, separator: str) -> _Doubt | None:
    # A point is the decimal mark unless semicolons hint that it may not be.
    for kind in _WITH_THREE if separator == ";" else [Kind.COMMA_AND_THREE]:
        if kind in profile.examples:
            question = "may have a decimal mark or a mark for thousands"
            return profile.examples[kind], f"{question}, {_OPEN} --decimal . or --decimal ,"
    return None


def _time_doubt(profile: Profile, converter: Converter) -> _Doubt | None:
    if converter.parsing.date_order is None and Sign.EITHER_FIRST in profile.examples:
        problem = f"may have the day or the month first, {_OPEN} --date-order dmy or --date-order mdy."
        return profile.examples[Sign.EITHER_FIRST], problem
    if _reads_as_time(profile, converter.parsing):
        return None
    example = as_text(cell(profile.leading, 0)), profile.first_line
    if profile.is_numeric and not converter.parsing.epoch_unit:
        return example, f"is a time in an unknown unit, {_OPEN} --epoch-unit s, ms, us or ns."
    if profile.kinds.total() >= _ENOUGH and not profile.count(Kind.DATE, Kind.TIME):
        return example, "is not a date and time, such as 2024-03-14 15:04:00, and neither are the others."
    return None


def _reads_as_time(profile: Profile, parsing: ParseOptions) -> bool:
    if 2 * profile.count(Kind.DATE, Kind.TIME) >= profile.kinds.total():
        return True
    return bool(2 * convert(profile.leading, TIMESTAMP, parsing).values.null_count <= len(profile.leading))


def _epoch_type(profile: Profile, parsing: ParseOptions) -> pa.DataType:
    if profile.kinds.total() == profile.count(Kind.WHOLE):
        return BIGINT
    # A DOUBLE holds seconds and milliseconds to the microsecond.
    return DOUBLE if profile.is_mostly(Kind.POINT) and parsing.decimal == "." else TEXT


def _lacks(survey: Survey, name: str) -> DataError:
    if survey.format.nameless:
        hint = f" It has {len(survey.names)} columns and no header: name them with --columns."
    else:
        listed = ", ".join(survey.names[:_LISTED])[:400] + ", ..." * (len(survey.names) > _LISTED)
        hint = suggestion(name, survey.names) or f" Its columns are: {listed}."
    return DataError(f'The file has no column "{name}".{hint}', Place(survey.stored.label))
