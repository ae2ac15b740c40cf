"""Reading and writing logs and catalogs: tables, message dumps and in-memory data frames."""
