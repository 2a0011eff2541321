"""Readers for tables: delimited text, Excel workbooks and Parquet."""
