"""Answers each line of [dialect, sql] with a line of {"Ok": rows} or {"Err": message}."""

import json
import logging
import sys

import duckdb
import sqlglot

logging.getLogger("sqlglot").setLevel(logging.ERROR)
db = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
db.execute("SET TimeZone = 'UTC'")


def text(value):
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.hex()
    return None if value is None else str(value)


def run(dialect, sql):
    strict = sqlglot.ErrorLevel.RAISE
    for statement in [sql] if dialect == "duckdb" else sqlglot.transpile(sql, dialect, "duckdb", error_level=strict):
        rows = db.execute(statement).fetchall()
    return [[text(value) for value in row] for row in rows]


for line in sys.stdin.buffer:
    try:
        answer = {"Ok": run(*json.loads(line))}
    except Exception as error:
        answer = {"Err": str(error)}
    print(json.dumps(answer), flush=True)
