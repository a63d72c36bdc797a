"""Reads Delta tables for delta.rs. It follows lake.py."""

import pyarrow
import pyarrow.compute

READERS = {
    "deltalake": lambda name: delta(name).to_pyarrow_table(),
    "DuckDB": lambda name: duck.sql(f"FROM {scan(name)}").to_arrow_table(),
}


def count(name):
    """A table that has not been made yet has no rows."""
    return delta(name).to_pyarrow_dataset().count_rows() if DeltaTable.is_deltatable(f"{ROOT}/{name}", OPTIONS) else 0


def text(value):
    """A value as Postgres takes it in."""
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, list):
        quoted = lambda item: '"' + text(item).replace("\\", "\\\\").replace('"', '\\"') + '"'
        return "{" + ",".join("NULL" if item is None else quoted(item) for item in value) + "}"
    return str(value)


def print_comparison(table):
    """Prints a psql script that loads what each reader sees, and selects the rows in which that and the source differ."""
    for reader, read in READERS.items():
        rows = read(f"public/{table}")
        print(f"CREATE TEMP TABLE seen (LIKE {table}); COPY seen ({', '.join(rows.column_names)}) FROM stdin (FORMAT csv);")
        for row in rows.to_pylist():
            print(",".join("" if value is None else '"' + text(value).replace('"', '""') + '"' for value in row.values()))
        print("\\.")
        for verdict, first, second in [("lacks", table, "seen"), ("has", "seen", table)]:
            rows = f"SELECT t::text FROM {first} t EXCEPT ALL SELECT t::text FROM {second} t"
            print(f"SELECT '{table} in {reader} {verdict} ' || left(t, 500) FROM ({rows}) differing LIMIT 5;")
        print("DROP TABLE seen;")


def check_filters(name):
    """Readers skip files by their statistics, so a bound that is too tight hides rows only from a query with a filter."""
    table = delta(name).to_pyarrow_dataset()
    rows = table.to_table()
    for column in rows.column_names:
        values = [it for it in rows[column].to_pylist() if it is not None and it == it and not isinstance(it, list)]
        for value in {min(values), max(values)} if values else []:
            equal = pyarrow.compute.field(column) == pyarrow.scalar(value, rows[column].type)
            counted = duck.execute(f"SELECT count(*) FROM {scan(name)} WHERE {column} = ?", [value]).fetchone()[0]
            assert table.to_table([], equal).num_rows == counted == values.count(value), (column, value, counted)
