"""Durable files on a local disk or an object store."""
