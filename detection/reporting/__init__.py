"""Presentation of results: terminal tables, HTML reports, charts and annotated images."""
