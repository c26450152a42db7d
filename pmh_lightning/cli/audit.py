"""``pmh audit``."""

from pathlib import Path

from rich.console import Console

from pmh_lightning.audit.claims import published
from pmh_lightning.audit.marks import audit
from pmh_lightning.audit.report import table_of, tally, write_audit
from pmh_lightning.cli.parser import Parser
from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from pmh_lightning.study.result import FILE_NAME


def run(command: str, arguments: list[str]) -> None:
    parser = Parser(prog="pmh audit", description="Sets finished studies beside the published claims.")
    parser.add_argument("folder", help="A study's folder, or one that holds several. The audit is written into it.")
    audit_folder(Path(parser.parse_args(arguments).folder).expanduser())


def audit_folder(folder: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 160
    files = sorted(folder.rglob(FILE_NAME))
    if not files:
        raise PMHError(
            f"{folder} holds no {FILE_NAME}, at any depth. Give a folder that `pmh study` or `pmh reproduce` wrote."
        )
    claims, studies = published(), {}
    for file in files:
        try:
            result = StudyResult.load(file.parent)
        except PMHError as error:
            console.print(f"Left out: {error}")
            continue
        if (result.recipe or {}).get("task") not in claims.tasks:
            console.print(f"Left out: {file.parent} is not a pmh study of a built-in task with published claims.")
        studies[str(file.parent.relative_to(folder))] = result
    findings = audit(claims, studies)
    write_audit(findings, claims, folder)
    studied = [finding for finding in findings if finding.study is not None]
    if studied:
        console.print(table_of("audit", studied).for_terminal())
    console.print(f"{tally(findings).capitalize()}.")
    console.print(f"Wrote {folder / 'audit.html'} and {folder / 'audit.json'}", soft_wrap=True)
