"""The docs keep step with the code and with each other."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from pydantic import ByteSize, SecretStr

from turnpike_core import errors
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings, variable
from turnpike_core.contract.descriptions import description
from turnpike_core.contract.files import is_configuration
from turnpike_core.engine import FrameTooLarge
from turnpike_core.values.units import DAY

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE = sorted(ROOT.glob("*/turnpike_*/**/*.py"))


def table(page, heading):
    """The rows, as lists of cells, of the page's tables whose first column has this heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in "".join(tables).splitlines()]


def names(cell):
    return re.findall(r"`(\w+)`", cell)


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
    return [f"`{name}`{'' if usual else f' (`{variable(name)}`)'}", default, description(Settings, name)]


def test_the_manual_has_every_setting_with_its_default_and_no_other():
    rows = [cells[:3] for cells in table("configuration.md", "Setting")]
    assert sorted(rows) == sorted(map(row, Settings.model_fields))


def error_codes(kind):
    return {kind.code}.union(*map(error_codes, kind.__subclasses__()))


def test_one_table_has_every_error_code_and_how_it_arrives():
    unanswered = {error.code for error in (errors.RelayDraining, errors.StoreUnavailable, FrameTooLarge)}
    of_the_store = {errors.StoreFull.code, errors.StoredDataDamaged.code}
    ways = {
        "refusal": error_codes(errors.Refused) - {errors.Refused.code} - unanswered | of_the_store,
        "no answer": unanswered | {errors.TurnpikeError.code},
        "failed turn": error_codes(errors.TurnFailed),
    }
    expected = [(code, way) for way, codes in ways.items() for code in codes]
    rows = table("functions.md", "Code")
    listed = [(code, way) for codes, arrives, _ in rows for code in names(codes) for way in arrives.split(", ")]
    assert sorted(listed) == sorted(expected)


def test_the_table_leaves_out_only_the_codes_that_reach_no_caller():
    listed = {code for codes, _, _ in table("functions.md", "Code") for code in names(codes)}
    codes = {kind.code for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)}
    assert codes - listed - {errors.Refused.code} == {errors.ConfigError.code, errors.LeaseLost.code}


def test_no_second_table_has_a_row_for_an_error_code():
    codes = error_codes(errors.Refused) | error_codes(errors.TurnFailed)
    first_cells = [cell for page in PAGES for cell in re.findall(r"^ *\|([^|]*)\|", page.read_text(), re.MULTILINE)]
    rows = Counter(code for cell in first_cells for code in names(cell) if code in codes)
    assert rows == dict.fromkeys(codes - {errors.Refused.code}, 1)


def warning_codes(path):
    """The codes that a module gives to `TurnWarning`, directly or through its variables and functions."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    parameters = {
        node.name: [parameter.arg for parameter in node.args.args if parameter.arg != "self"]
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    bound, given = defaultdict(list), []
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(name)]):
                bound[name].append(node.value)
            case ast.Call(ast.Name("TurnWarning")):
                given += [keyword.value for keyword in node.keywords if keyword.arg == "code"]
            case ast.Call(ast.Name(function) | ast.Attribute(attr=function)):
                for name, value in zip(parameters.get(function, ()), node.args, strict=False):
                    bound[name].append(value)

    def values(node):
        match node:
            case ast.Constant(code):
                return {code}
            case ast.IfExp():
                return values(node.body) | values(node.orelse)
            case ast.Name(name) if name in bound:
                return set().union(*map(values, bound[name]))
            case ast.Attribute(attr="code"):  # This copies the code of another warning.
                return set()
        pytest.fail(f"{path}:{node.lineno}: this test cannot tell which warning code is meant")

    return set().union(*map(values, given))


def test_one_table_has_every_warning_code_and_no_other():
    in_source = set().union(*(warning_codes(path) for path in SOURCE if "TurnWarning(" in path.read_text()))
    assert sorted(code for codes, _ in table("functions.md", "Warning") for code in names(codes)) == sorted(in_source)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_link(target, anchor):
    assert target.exists(), target
    assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "skills/SKILL.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        check_link(page.parent / path if path else page, anchor)


def test_every_page_that_a_message_a_comment_or_an_alert_names_exists():
    files = [*SOURCE, *ROOT.glob("bench/*.py"), *ROOT.glob("*.y*ml"), *ROOT.glob("infra/**/*.yaml")]
    named = {found for file in files for found in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())}
    assert ("docs/runbook.md", "turnpikenohandlers") in named
    for path, anchor in named:
        check_link(ROOT / path, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]


def test_the_table_of_configuration_has_each_agents_names():
    rows = {reader: tuple(re.findall("`(.+?)`", cell)) for reader, cell in table("input.md", "Read by")}
    assert all(map(is_configuration, rows.pop("git")))
    assert rows == {entry.contract.title: entry.project_configuration for entry in AGENTS.values()}
