"""Comes before each program that `Lake::python` runs, once ROOT and OPTIONS are set."""

import importlib.resources

import duckdb
from deltalake import DeltaTable


def delta(name):
    """The table `schema/table`, opened by the deltalake package."""
    return DeltaTable(f"{ROOT}/{name}", storage_options=OPTIONS)


def scan(name):
    """The same table in DuckDB's SQL."""
    return f"delta_scan('{ROOT}/{name}')"


# DuckDB downloads nothing, and loads an extension only if DuckDB's makers have signed it.
duck = duckdb.connect(config={"autoinstall_known_extensions": False, "allow_community_extensions": False})
duck.sql("SET TimeZone = 'UTC'")
for extension in ["httpfs", "delta"] if OPTIONS else ["delta"]:
    package = importlib.resources.files(f"duckdb_extension_{extension}")
    duck.load_extension(str(package / f"extensions/v{duckdb.__version__}/{extension}.duckdb_extension"))
if OPTIONS:
    duck.sql(
        """CREATE SECRET (TYPE s3, KEY_ID '{aws_access_key_id}', SECRET '{aws_secret_access_key}', REGION '{aws_region}',
        ENDPOINT '{address}', URL_STYLE 'path', USE_SSL false)""".format(
            address=OPTIONS["aws_endpoint"].removeprefix("http://"), **OPTIONS
        )
    )
