"""Errors, file access, locks, logging and communication between distributed ranks."""
