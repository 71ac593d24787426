"""Aggregates over a plain list of rows, as a textbook gives them."""

import statistics

_OF_VALUES = {
    "sum": sum,
    "avg": lambda values: sum(values) / len(values),
    "min": min,
    "max": max,
    "bool_and": all,
    "bool_or": any,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
    "listagg": ",".join,
    "median": statistics.median,
    "stddev_pop": statistics.pstdev,
    "stddev": lambda values: statistics.stdev(values) if len(values) > 1 else None,
    "variance": lambda values: float(statistics.variance(values)) if len(values) > 1 else None,
}


def aggregate(name, columns, distinct, rows):
    if not columns:
        return len(rows)
    if name in ("min_by", "max_by"):
        ranked = [row for row in rows if row[columns[1]] is not None]
        choose = min if name == "min_by" else max
        return choose(ranked, key=lambda row: row[columns[1]])[columns[0]] if ranked else None
    values = [row[columns[0]] for row in rows]
    if distinct:
        values = list(dict.fromkeys(values))
    if name == "array_agg":
        return values or None
    values = [value for value in values if value is not None]
    if name == "count":
        return len(values)
    if name == "count_if":
        return sum(values)
    return _OF_VALUES[name](values) if values else None
