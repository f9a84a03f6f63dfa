"""Stage 2: turn what was read into findings.

To add a finding:

1. Give it a code, a severity and advice in `causes.py`.
2. Write its check in `trial.py` or `driver.py`, and list it in that file's `CHECKS`.
3. Add its code to the table in docs/audit.md. A test fails until you do.
"""
