import re

from support import ROOT


def test_windows_commands_name_a_version_so_that_the_launcher_ignores_the_shebang():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    pages.remove(ROOT / "CHANGELOG.md")
    text = "\n".join(page.read_text() for page in pages)
    commands = re.findall(r"(?:^ *|`)py (.*?)(scripts\\\w+)", text, re.M)
    assert {options for options, _ in commands} == {"-3 "}
    for _, script in commands:
        compile((ROOT / script.replace("\\", "/")).read_text(), script, "exec")
