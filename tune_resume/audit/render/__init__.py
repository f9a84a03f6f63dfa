"""Stage 3: show a report as text, JSON or an HTML page."""
