"""The docs keep step with the code and with each other."""

import re
from pathlib import Path

import pytest
from pydantic import ByteSize, SecretStr

from turnpike_cli.options import variable
from turnpike_core.config.settings import Settings
from turnpike_core.values.units import DAY

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def shown(default):
    match default:
        case bool():
            return f"`{str(default).lower()}`"
        case ByteSize():
            return f"{default // 2**20 if default < 2**30 else default // 2**30} {'MiB' if default < 2**30 else 'GiB'}"
        case SecretStr():
            return shown(default.get_secret_value())
        case tuple() if default:
            return shown(",".join(default))
        case float() if default >= DAY:
            return f"{default:.0f} ({default / DAY:g} days)"
        case int() | float():
            return f"{default:.10g}"
        case str():
            return f"`{default}`"
    return ""


def row(name):
    field = Settings.model_fields[name]
    default = (
        str(field.default) if isinstance(field.default, ByteSize) and field.default % 2**20 else shown(field.default)
    )
    usual = variable(name) == f"TURNPIKE_{name.upper()}"
    return f"| `{name}`{'' if usual else f' (`{variable(name)}`)'} | {default} | {field.description} |"


def test_the_settings_page_has_every_setting_with_its_default_and_no_other():
    rows = re.findall(r"^\| `.*", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(map(row, Settings.model_fields))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
