"""From input files to records: find the files, cut them into units, parse each unit."""
