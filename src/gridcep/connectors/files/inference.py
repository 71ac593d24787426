"""Decides the columns of an input from the surveys of its files, and the converters for reading them."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import pyarrow as pa

from gridcep.connectors.files.survey import Survey
from gridcep.formats.chunks import PLAIN_WHOLE
from gridcep.formats.converters import Converter
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Fallback, Kind, Profile, Sign, fallback_of, type_of
from gridcep.formats.values.arrays import as_text, cell
from gridcep.formats.values.conversion import ParseOptions, convert, find_name, language_type
from gridcep.formats.values.events import stored_fields
from gridcep.formats.values.time_formats import likely_format, read_formatted
from gridcep.formats.values.times import JOINED_TIME, are_tight_intervals
from gridcep.model.errors import DataError, Place, suggestion
from gridcep.model.types import BIGINT, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP, is_number
from gridcep.plan.basic import Source

_TIME_NAME = r"(?i)_?(ts|time|timestamp|datetime|epoch|event_?time)"
_NAMED_ZONE = (
    r"(?i)(?:(?<![a-z])(?:utc|gmt)|(?-i:(?<=[a-z])(?:UTC|GMT|Utc)))"
    r"(?: ?([+-](?:0?\d|1[0-2]))(?::?00)?)?(?![a-z\d:]| ?[+-] ?\d)"
)
_OTHER_ZONE = r"(?i)local|bst|offset"
_LOCAL_ZONE = r"(?i)(?<![a-z])(?:ces?t|mes?z|ees?t|bst|[pmec]dt|[pm]st|aest|local|lokal)(?![a-z])"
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
            time_name = self._likeliest_time(types)
        if time_name and (
            time_name in (pair or ()) or self._is_time(time_name, types[time_name], needs_real_time)
        ):
            types[time_name] = TIMESTAMP
        if time_column and not time_name:
            for survey in self._surveys:
                if survey.format.nameless:
                    raise _lacks(survey, time_column)
        return pa.schema(types.items())

    def fallback(self, column: pa.Field) -> Fallback:
        return fallback_of(self._profiles(column.name), column.type)

    def zone_of(self, name: str) -> str:
        """The zone of a column's times that name none: the input's, unless the column's name says UTC."""
        named = re.search(_NAMED_ZONE, name)
        if named is None or self._options.own_timezone or re.search(_OTHER_ZONE, name):
            return self._options.timezone
        # These zones' names have the sign the other way round.
        hours = int(named[1] or 0)
        return f"Etc/GMT{-hours:+}" if hours else "UTC"

    def notes(self, name: str, converters: Sequence[Converter]) -> Iterator[str]:
        """What was assumed of the times in the first file of the input of this name."""
        options = self._options
        for each in converters:
            if each.target.type != TIMESTAMP or each.column is None or each.parsing.time_format:
                continue
            column, profile = each.clock or each.column, self._surveys[0].profile(each.column)
            first = as_text(cell(profile.leading, 0)) if len(profile.leading) else ""
            if profile.iso_type == TIMESTAMP or self._surveys[0].own_types.get(each.column) == TIMESTAMP:
                continue
            if profile.is_numeric:
                if not options.epoch_unit and re.fullmatch(r"(19|[2-4]\d)\d{8}", first):
                    reading = "was read as seconds since 1970, and so lies after 2029"
                    yield f'"{first}" in column {column} {reading}. --time-format or --epoch-unit settles it.'
            elif each.parsing.timezone != options.timezone:
                yield f'"{column}" was read in the zone that it names. --timezone {name}=ZONE sets another.'
            elif options.timezone == "UTC" and not options.own_timezone and re.search(_LOCAL_ZONE, column):
                yield f'Times in "{column}" without a zone were read as UTC. Set --timezone if need be.'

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

    def _likeliest_time(self, types: dict[str, pa.DataType]) -> str | None:
        """Of an input without a column of times."""
        named = [name for name in types if re.fullmatch(_TIME_NAME, name)]
        dates = [name for name in types if types[name] == DATE]
        # Beside a date, a column "time" may only count the hours.
        good = (name for name in named if not dates or self._is_time(name, TEXT, needs_real_time=False))
        written = (
            name
            for name, kind in types.items()
            if kind == TEXT
            and self._profiles(name)[0][0].kinds
            and self._is_time(name, TEXT, needs_real_time=False)
        )
        return next(good, None) or next(iter(dates), None) or next(written, None)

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
        kind = type_of(self._profiles(name), quoted=all(survey.format.quotes_text for survey, _ in holders))
        is_formatted = kind == TEXT and any(self._time_format(survey, column) for survey, column in holders)
        return TIMESTAMP if is_formatted else kind

    def _time_format(self, survey: Survey, column: str) -> str | None:
        """The user's, for the columns that are mostly written in it."""
        stated, first = self._options.time_format, survey.profile(column).leading
        if stated is None or first.type not in (TEXT, BIGINT, DOUBLE):
            return None
        fits = read_formatted(first, stated, survey.decimal(column) or ".").valid
        return stated if 2 * fits.sum() > len(fits) else None

    def _profiles(self, name: str) -> list[tuple[Profile, str]]:
        """The column's profile and decimal mark in each file."""
        return [
            (each.profile(column), self._decimal(each, column) or ".") for each, column in self._holders(name)
        ]

    def _is_time(self, name: str, kind: pa.DataType, needs_real_time: bool) -> bool:
        if kind in (TIMESTAMP, DATE, NULL) or kind == BIGINT:
            return (
                kind != BIGINT
                or needs_real_time
                or bool(self._options.epoch_unit or self._options.time_format)
            )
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
        return ParseOptions(
            self.zone_of(column),
            decimal or ".",
            order,
            options.epoch_unit,
            exact,
            self._time_format(survey, column),
            options.date,
            are_tight_intervals(survey.profile(column).leading),
        )

    def _converter(self, survey: Survey, target: pa.Field, source: Source) -> Converter:
        column, clock = survey.locate(target.name, self.declared), None
        if target.type == TIMESTAMP and (pair := survey.date_and_clock):
            is_time = target.name in (source.time_column, JOINED_TIME)
            if (is_time and column in (None, pair[0])) or column == pair[1]:
                column, clock = pair
            elif is_time:
                column, clock = next((each for each in survey.pairs if column in each), (column, None))
        if column is None:
            return Converter(target, None, tentative=not survey.covers(None))
        profile, exact = survey.profile(column), not source.declared
        tentative = not survey.covers(column)
        if survey.format.has_types:
            tentative &= survey.own_types[column] == TEXT and target.type != TEXT
        if target.type == TEXT:
            guarded = profile.signs[Sign.GUARDED] > 0 and not survey.format.quotes_text
            has_ids = profile.count(Kind.DIGITS, Kind.CODE) > 0 or survey.format.quotes_text or guarded
            return Converter(
                target,
                column,
                ParseOptions(exact=exact),
                guarded=guarded,
                tentative=tentative and exact,
                has_ids=has_ids,
            )
        parsing = self._parsing(survey, column, exact)
        parse_as = TEXT
        if target.type == DOUBLE and parsing.decimal == ".":
            parse_as = DOUBLE
        elif target.type == BIGINT:
            parse_as = PLAIN_WHOLE
        elif clock:
            zone = self.zone_of(clock) if parsing.timezone == self._options.timezone else parsing.timezone
            tight = are_tight_intervals(survey.profile(clock).leading)
            parsing = replace(parsing, timezone=zone, tight_intervals=tight)
        elif target.type == TIMESTAMP and not (parsing.time_format or parsing.tight_intervals):
            parse_as = profile.iso_type or _epoch_type(profile, parsing)
        return Converter(target, column, parsing, clock, parse_as=parse_as, tentative=tentative)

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
            doubt = _time_doubt(
                profile,
                converter,
                self._options.time_format if converter.target.name == source.time_column else None,
            )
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


def _time_doubt(profile: Profile, converter: Converter, stated_format: str | None) -> _Doubt | None:
    parsing = converter.parsing
    if parsing.time_format or not len(profile.leading):
        return None
    if parsing.date_order is None and Sign.EITHER_FIRST in profile.examples:
        problem = f"may have the day or the month first, {_OPEN} --date-order dmy or --date-order mdy."
        return profile.examples[Sign.EITHER_FIRST], problem
    example = as_text(cell(profile.leading, 0)), profile.first_line
    if (
        profile.is_numeric
        and not parsing.epoch_unit
        and not stated_format
        and (likely := likely_format(profile.leading))
    ):
        return (
            example,
            f"looks like {likely[0]}. If it is, set --time-format {likely[1]}. "
            "If it counts from 1970, set --epoch-unit.",
        )
    if _reads_as_time(profile, parsing):
        return None
    if stated_format:
        return example, f'does not fit --time-format "{stated_format}".'
    if profile.is_numeric and not parsing.epoch_unit:
        return example, f"is a time in an unknown unit, {_OPEN} --epoch-unit s, ms, us or ns."
    if profile.is_mostly(Kind.CLOCK):
        return example, "is a time of day with no date. Give the day with --date YYYY-MM-DD."
    if profile.kinds.total() >= _ENOUGH and not profile.count(Kind.DATE, Kind.TIME):
        problem = "is not a date and time, such as 2024-03-14 15:04:00, and neither are the others."
        return example, f"{problem} --time-format states another spelling."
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
