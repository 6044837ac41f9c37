"""The ADBC Flight SQL driver against the fixture."""

import datetime
import os
import sys

import pytest
from adbc_driver_flightsql import dbapi

ADDRESS = f"grpc://127.0.0.1:{sys.argv[1]}"
LOGIN = {"username": os.environ["PGUSER"], "password": os.environ["PGPASSWORD"]}

with (
    dbapi.connect(ADDRESS, db_kwargs=LOGIN, autocommit=True) as connection,
    connection.cursor() as cursor,
):
    cursor.execute("SELECT * FROM sales")
    assert cursor.fetch_arrow_table().num_rows == 5000
    cursor.execute("SELECT * FROM kinds")
    assert cursor.fetch_arrow_table().num_rows == 5
    for text in ["it's", "x' OR true --"]:
        cursor.execute(
            "SELECT ? AS a, ? + 1 AS b, ? AS c", [text, 41, datetime.date(2025, 3, 1)]
        )
        assert cursor.fetchall() == [(text, 42, datetime.date(2025, 3, 1))]
    cursor.execute("SELECT order_id FROM sales WHERE false")
    assert cursor.fetch_arrow_table().column_names == ["order_id"]
    with pytest.raises(dbapi.Error, match="did you mean `sales`"):
        cursor.execute("SELECT * FROM sale")
    with pytest.raises(dbapi.Error, match="division by zero"):
        cursor.execute("SELECT 1 / (order_id - 1000) FROM sales")
        cursor.fetchall()

    assert connection.adbc_get_info()["vendor_name"] == "tidemill"
    assert "amount" in connection.adbc_get_table_schema("sales").names
    [catalog] = connection.adbc_get_objects().read_all().to_pylist()
    tables = {
        table["table_name"]
        for schema in catalog["catalog_db_schemas"]
        for table in schema["db_schema_tables"]
    }
    assert catalog["catalog_name"] == "shop" and {"sales", "big_sales"} <= tables

for login, message in [
    (LOGIN | {"password": "wrong"}, "password is wrong"),
    ({}, "log in"),
    (LOGIN | {"adbc.flight.sql.rpc.call_header.database": "other"}, "no model `other`"),
]:
    with (
        pytest.raises(dbapi.Error, match=message),
        dbapi.connect(ADDRESS, db_kwargs=login, autocommit=True) as other,
    ):
        other.cursor().execute("SELECT 1")
