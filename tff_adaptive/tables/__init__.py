"""Text tables, workbooks and JSON, as people save them. Data and device files are read with it."""
