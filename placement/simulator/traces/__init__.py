"""Reads traces of requests from CSV and JSON files."""
