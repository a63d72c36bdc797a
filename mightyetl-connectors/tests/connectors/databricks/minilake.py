"""Serves minilake on loopback until its input ends, and prints its address.

Its APIs for files, statements and the catalog are as they come. What its SQL lacks is put in front of its engine:
CREATE VOLUME, COPY INTO, Databricks's dialect, results as text, and the answer to a query of a missing table.
"""

import base64
import logging
import os
import re
import socket
import sys
import threading

import sqlglot
import uvicorn
from fastapi.responses import JSONResponse
from minilake.app import create_app
from minilake.config import settings
from minilake.errors import DatabricksError
from minilake.services import sql_statements

execute = sql_statements._execute_sql_real_typed
files = settings.data_dir / "dbfs"


async def translated(warehouse, sql, *rest):
    if volume := re.fullmatch(r"CREATE VOLUME IF NOT EXISTS `(.*)`", sql):
        files.joinpath("Volumes", *volume[1].split("`.`")).mkdir(parents=True, exist_ok=True)
        sql = "SELECT 1"
    elif copy := re.match(r"COPY INTO (\S+) FROM '/(.*?)' FILEFORMAT = PARQUET FILES = \('(.*?)'\)", sql):
        sql = f"INSERT INTO {copy[1]} SELECT * FROM read_parquet('{files / copy[2] / copy[3]}')"
    try:
        return await execute(warehouse, sqlglot.transpile(sql, "databricks", "duckdb")[0], *rest)
    except DatabricksError as error:
        if sql.endswith(" LIMIT 0") and "does not exist" in error.message:
            raise DatabricksError(error_code="TABLE_OR_VIEW_NOT_FOUND", message="", status_code=400) from None
        print(error.message, file=sys.stderr)
        raise


def text(value):
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if value is None else str(value)


async def refused(request, error):
    if error.error_code != "TABLE_OR_VIEW_NOT_FOUND":
        return await usual(request, error)
    status = {"state": "FAILED", "error": {"message": f"[{error.error_code}]"}}
    return JSONResponse({"statement_id": "missing", "status": status})


logging.disable()
sql_statements._format_value = text
sql_statements._execute_sql_real_typed = translated
app = create_app()
usual = app.exception_handlers[DatabricksError]
app.add_exception_handler(DatabricksError, refused)
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
sys.stdout = open(os.devnull, "w")
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
