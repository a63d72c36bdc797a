"""Copies Postgres tables into Delta tables with dlt: load.py URL FOLDER WORK_FOLDER BACKEND TABLE..."""

import os
import sys

# dlt reads these when it is imported.
os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"
os.environ["RUNTIME__LOG_LEVEL"] = "ERROR"
os.environ["DLT_DATA_DIR"] = sys.argv[3]

import dlt
from dlt.sources.sql_database import sql_table

url, folder, _, backend, *tables = sys.argv[1:]
BACKENDS = {
    # The whole table in memory, read over a connection for each core.
    "connectorx": ("connectorx", {"conn": url, "partition_on": "id", "partition_num": os.cpu_count()}),
    "connectorx-stream": (
        "connectorx",
        {"conn": url, "return_type": "arrow_stream", "partition_on": "id", "partition_num": os.cpu_count()},
    ),
    "pyarrow": ("pyarrow", {"tz": "UTC"}),
}
name, arguments = BACKENDS[backend]
resources = [
    sql_table(
        url.replace("postgres://", "postgresql+psycopg2://"),
        table=table,
        backend=name,
        backend_kwargs=arguments,
        chunk_size=100_000,
    )
    for table in tables
]
pipeline = dlt.pipeline("bench", destination=dlt.destinations.filesystem(folder), dataset_name="public")
pipeline.run(resources, table_format="delta", loader_file_format="parquet")
