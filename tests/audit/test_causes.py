"""What every finding needs: its position among the causes, a check, and a row in the manual."""

import re
from pathlib import Path

import pytest

from tune_resume.audit import checks
from tune_resume.audit.checks.causes import SEVERITIES, Cause


@pytest.fixture
def documented_severities(request):
    """The last column of the table of codes in docs/audit.md, by code."""
    manual = (request.config.rootpath / "docs/audit.md").read_text(encoding="utf-8")
    return dict(re.findall(r"^\| `([a-z]+(?:-[a-z]+)+)` \| .* \| (.*) \|$", manual, re.MULTILINE))


def test_causes_are_listed_worst_first():
    severities = [cause.severity for cause in Cause]
    assert severities == sorted(severities, key=SEVERITIES.index)


def test_the_manual_lists_exactly_the_codes_that_exist(documented_severities):
    assert set(documented_severities) == {cause.code for cause in Cause}, "update the table in docs/audit.md"


def test_the_manual_gives_every_severity_of_a_code(documented_severities):
    lacking = [cause.name for cause in Cause if cause.severity not in documented_severities[cause.code]]
    assert lacking == [], "update the table in docs/audit.md"


def test_every_cause_has_a_check():
    source = "".join(file.read_text(encoding="utf-8") for file in Path(checks.__file__).parent.glob("*.py"))
    assert set(Cause.__members__) == set(re.findall(r"\bCause\.([A-Z_]+)", source))
