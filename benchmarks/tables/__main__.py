"""Regenerate the tables of every page in place."""

from benchmarks.tables import PAGES, render_tables

for path in PAGES:
    path.write_text(render_tables(path.read_text()))
